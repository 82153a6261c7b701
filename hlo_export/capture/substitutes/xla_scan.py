"""torch_xla's `scan` runs its body on tensors without data, and reading one of those aborts the process."""

import sys
from typing import Any, NoReturn

import torch

from hlo_export.capture.patches import Patches
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.refs import leaves_of


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    traced = next(x for x in leaves_of((args, kwargs)) if isinstance(x, Traced))
    raise traced.content.tracer.b.refusal(
        "torch_xla's scan builds its loop outside PyTorch",
        "write it as a Python loop, such as `for x in xs`, which converts to one loop",
    )


def restore_gru(patches: Patches) -> None:
    """Importing torch_xla replaces `nn.GRU` with a subclass that computes the same by `scan`."""
    if module := sys.modules.get("torch_xla.experimental.gru"):
        patches.set(module.GRU, "forward", torch.nn.modules.rnn.GRU.forward)
