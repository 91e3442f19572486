"""The operators that ONNX Runtime's optimisers and quantisers write into files, with the meaning they have there."""

from holdall.formats.onnx.operators.microsoft import attention, fusions, quantized  # noqa: F401
