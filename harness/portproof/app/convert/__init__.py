"""Handing over: the weights as a state_dict, and a first draft through ONNX."""
