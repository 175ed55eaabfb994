"""HDF5 files: their groups, attributes and datasets.

`store` walks a file. It reads each node with `headers`, our own parser, or if that declines, with
h5py, which `library` calls. `describe` then picks a stored array from `arrays` or `chunks`.
"""
