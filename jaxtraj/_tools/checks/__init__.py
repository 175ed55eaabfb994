"""Finding what silently ruins training."""
