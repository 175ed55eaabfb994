"""RLDS as TensorFlow Datasets stores it: one TFRecord record for each episode."""
