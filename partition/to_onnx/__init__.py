"""A model's inference in ONNX's own operators."""

from partition.to_onnx.models import to_onnx

__all__ = ["to_onnx"]
