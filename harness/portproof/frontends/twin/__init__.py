"""The twin: a TensorFlow graph run with PyTorch calls, so that one recorder serves both sides."""
