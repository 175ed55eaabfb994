"""Episodes: columns, the boundaries between episodes, and what is known about each."""
