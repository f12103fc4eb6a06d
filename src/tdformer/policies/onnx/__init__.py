"""An ONNX file as a policy. It holds a graph of standard operators, and no code that could run.

The `onnx` and `onnxruntime` libraries are imported only once a file is read or written.
"""

from tdformer.policies.onnx.policy import OnnxPolicy, is_onnx

__all__ = ["OnnxPolicy", "is_onnx"]
