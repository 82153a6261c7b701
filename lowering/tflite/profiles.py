"""What a consumer of .tflite files takes, and what it gets wrong.

The passes ask a profile for these facts, and never which consumer it stands for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from lowering.tflite.ir.kernels import KERNELS, Kernel
from shape_inference import Shape, is_static


@dataclass(frozen=True)
class Profile:
    name: str
    kernels: Mapping[str, Kernel]
    static_rank: int  # the most axes that a tensor should have, where merging axes allows it
    dynamic_rank: int
    transpose_rank: int  # of a dynamic tensor
    has_checks: bool  # whether the graph itself refuses bad sizes and indices
    skips_copies: bool  # as XNNPACK does after a resize: see `ir/copies.py`
    fails_on_empty: bool  # as TRANSPOSE, BROADCAST_TO and SCATTER_ND do in TensorFlow Lite 2.14
    gathers_rows: bool  # whether a GATHER is the fastest way to copy rows
    splits_attention: bool  # whether small ops are cheap enough for attention in pieces
    has_integer_kernels: bool  # whether it computes on quantised activations
    has_exact_power: bool  # whether POW gives the exact root of a square
    has_infinite_constants: bool  # a shader cannot spell them
    clips_max_pool: bool  # whether its max pool starts from -10000, and so returns no less
    overwrite_guard: Literal["SHAPE", "CAST", "TILE"]  # the op that protects a tensor: see `ir/overwrites.py`

    def preferred_rank(self, shape: Shape) -> int:
        return self.static_rank if is_static(*shape) else self.dynamic_rank


# A static file keeps to the four axes of GPU and NPU delegates, and a dynamic one to what every kernel takes.
CPU = Profile(
    "cpu",
    KERNELS,
    static_rank=4,
    dynamic_rank=5,
    transpose_rank=6,
    has_checks=True,
    skips_copies=True,
    fails_on_empty=True,
    gathers_rows=True,
    splits_attention=True,
    has_integer_kernels=True,
    has_exact_power=True,
    has_infinite_constants=True,
    clips_max_pool=False,
    overwrite_guard="SHAPE",
)

# The accelerator lacks these, or in the case of TOPK_V2 gets it wrong. The legaliser has other ways.
_NOT_ON_GPU = ("NON_MAX_SUPPRESSION_V4", "SCATTER_ND", "SPARSE_TO_DENSE", "TOPK_V2")
_GPU_KERNELS = {code: kernel for code, kernel in KERNELS.items() if code not in _NOT_ON_GPU}

# An app may fall back to the CPU with such a file, so it still allows for XNNPACK.
GPU = Profile(
    "gpu",
    {**_GPU_KERNELS, "CUMSUM": replace(KERNELS["CUMSUM"], dtypes="float32")},
    static_rank=4,
    dynamic_rank=4,
    transpose_rank=4,
    has_checks=False,
    skips_copies=True,
    fails_on_empty=False,
    gathers_rows=False,
    splits_attention=False,
    has_integer_kernels=False,
    has_exact_power=False,
    has_infinite_constants=False,
    clips_max_pool=True,
    overwrite_guard="TILE",  # the one copy that the accelerator never merges into its neighbours
)

# LiteRT.js holds the same accelerator, and the GPU's spelling keeps within its further limits.
WEB = replace(GPU, name="web")

# For NPUs and microcontrollers.
INTEGER = replace(
    CPU,
    name="integer",
    has_checks=False,
    fails_on_empty=False,
    gathers_rows=False,
    splits_attention=False,
    overwrite_guard="CAST",  # accelerators take no SHAPE
)
