"""What both the worker and portproof run. Python 3.6+; imports only NumPy."""
