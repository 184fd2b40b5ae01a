"""Weight export, and the ONNX route."""
