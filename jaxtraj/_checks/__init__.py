"""`check`: what would silently ruin training."""
