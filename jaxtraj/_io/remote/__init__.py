"""Datasets that lie elsewhere than in a local folder: on the hub, in buckets, on web servers."""
