"""Parquet and Arrow IPC files: their columns as arrays and as byte strings."""
