"""Load, fine-tune, evaluate and convert TorchScript and ONNX models without their source."""
