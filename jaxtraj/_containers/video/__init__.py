"""MP4 files: where each frame lies, and decoding it."""
