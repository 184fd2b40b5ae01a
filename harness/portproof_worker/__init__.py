"""The worker that records a TensorFlow reference. Python 3.6+; imports only TensorFlow and NumPy."""
