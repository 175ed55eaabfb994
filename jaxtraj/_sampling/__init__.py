"""From record numbers to batches, and the order in which the numbers come."""
