"""`index=`: keeping what a load found out in a file, and loading from that."""
