"""Any HDF5 or `.npz` file that is of no other format: a lab's own layout."""
