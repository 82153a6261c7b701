"""Making PyTorch's own layers do under a trace what they do in eager."""

import threading
from typing import Any

import torch
from torch import nn

from hlo_export.capture.internals import CAUSAL_MASK_TEST, PADDING_LAST_TEST, transformer_layers
from hlo_export.capture.patches import Patches
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.tensors import Traced


def patch(patches: Patches) -> None:
    """Calls from other threads are left alone."""
    encode = nn.TransformerEncoder.forward
    detect = getattr(transformer_layers, CAUSAL_MASK_TEST)
    is_padded_last = getattr(torch, PADDING_LAST_TEST)
    thread = threading.current_thread()  # whose eager runs must pass the same hint as its traces

    @unlogged
    def forward(
        self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        if mask is not None or not _drops_padding(self, src, src_key_padding_mask):
            return encode(self, src, mask, src_key_padding_mask, is_causal)
        dropped, padding = _dropped_positions(self, src_key_padding_mask)
        hook = self.layers[-1].register_forward_hook(lambda _, args, y: y.masked_fill(dropped[..., None], 0))
        with hook:
            return encode(self, src, None, padding, is_causal)

    @unlogged
    def is_causal_mask(mask: Any, is_causal: Any = None, size: Any = None) -> bool:
        """The hint only lets a kernel skip a mask that it is equal to, so the mask does without a branch."""
        if threading.current_thread() is not thread:
            return detect(mask, is_causal, size)
        return is_causal is True

    @unlogged
    def may_nest(src: Any, mask: Any) -> bool:
        """Older versions ask this under a trace too, where `forward` above stands in for nested tensors."""
        return not (isinstance(src, Traced) or isinstance(mask, Traced)) and is_padded_last(src, mask)

    patches.set(torch, PADDING_LAST_TEST, may_nest)
    patches.set(nn.TransformerEncoder, "forward", forward)
    patches.set(transformer_layers, CAUSAL_MASK_TEST, is_causal_mask)


def _drops_padding(encoder: Any, src: Any, padding: Any) -> bool:
    """Whether eager would take its fast path, on nested tensors, for a mask that has its padding last."""
    return (
        isinstance(src, Traced)
        and padding is not None
        and src.ndim == 3
        and getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not (encoder.layers[0].training or torch.is_autocast_enabled() or torch.is_grad_enabled())
    )


def _dropped_positions(encoder: Any, padding: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions that come out as zeros, and the mask for the layers."""
    padded = padding != 0 if padding.is_floating_point() else padding
    beyond = torch.arange(padded.shape[1], device=padded.device) >= (~padded).sum(1, keepdim=True)
    if not getattr(encoder, "mask_check", True):
        return beyond, beyond
    dropped = padded & (padded == beyond).all()
    return dropped, padding.masked_fill(dropped, -torch.inf) if padding.is_floating_point() else padding
