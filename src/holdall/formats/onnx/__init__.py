"""ONNX files: reading them as graphs, and writing models as them."""
