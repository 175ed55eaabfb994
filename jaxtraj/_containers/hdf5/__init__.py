"""HDF5 files: their groups, attributes and datasets."""
