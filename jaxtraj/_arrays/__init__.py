"""Columns: the rows of one leaf, wherever they are kept."""
