"""vLLM's CPU matrix product rejects a transposed input, which HunyuanOCR's patch merger gives it.

A worker imports this module when `worker_extension_cls` names its class.
"""

from vllm import _custom_ops

_multiply = _custom_ops.onednn_mm
_custom_ops.onednn_mm = lambda handler, inputs, bias: _multiply(handler, inputs.contiguous(), bias)


class Extension:
    pass
