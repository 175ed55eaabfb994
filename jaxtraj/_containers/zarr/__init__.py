"""zarr hierarchies in a folder or a zip archive: their arrays, chunks and codecs."""
