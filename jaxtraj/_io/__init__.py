"""The only code that touches a dataset's bytes or lists its folders, and the cache folder."""
