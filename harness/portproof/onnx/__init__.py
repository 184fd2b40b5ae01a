"""An ONNX model as PyTorch source, checked against onnxruntime. It serves `convert`, and .onnx references."""
