"""The only layer that puts anything on a device."""
