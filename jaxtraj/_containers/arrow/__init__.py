"""Parquet and Arrow files: their columns as arrays."""
