"""The stream of batches: what each holds, reading ahead, and resuming."""
