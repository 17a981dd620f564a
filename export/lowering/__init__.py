"""What the TOSA and ONNX writers share: an operator's own code, replayed on a format's building blocks."""
