"""Statistics in one pass, and the accumulators that they and others are made with."""
