"""Ways of storing arrays in files. A container knows bytes, and nothing of robots."""
