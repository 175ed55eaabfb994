"""The normaliser, and `flatten`: from a batch's leaves to a model's inputs."""
