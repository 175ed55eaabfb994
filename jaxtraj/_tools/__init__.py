"""What is computed from episodes: statistics, normalisation and checks."""
