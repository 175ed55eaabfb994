"""Saving episodes: `Writer`, `Episodes.save`, and one module for each format they write."""
