"""Ready-made hooks for `FSDPModule.register_comm_hook`."""

from ._engine import _C

__all__ = ["all_reduce_hook", "bf16_compress_hook", "fp16_compress_hook", "reduce_scatter_hook"]

reduce_scatter_hook = _C.reduce_scatter_hook
all_reduce_hook = _C.all_reduce_hook
fp16_compress_hook = _C.fp16_compress_hook
bf16_compress_hook = _C.bf16_compress_hook
