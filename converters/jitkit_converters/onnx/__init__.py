"""ONNX files: reading, lowering to torch code, and writing."""
