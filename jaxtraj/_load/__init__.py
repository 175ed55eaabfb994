"""From a path to `Episodes`: find, list, select, check, then cache."""
