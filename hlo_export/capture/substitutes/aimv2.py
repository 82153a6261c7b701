"""AIMv2's text encoder is causal only if the batch has padding, unless it knows that it is being exported.

transformers leaves a plain causal mask to the attention kernel, and this model tells that not to apply one.
"""

from collections.abc import Callable
from typing import Any

import torch

MODULE = "transformers.models.aimv2.modeling_aimv2"
NAMES = "Aimv2TextModel.forward", "Aimv2Attention.__init__"
FINGERPRINT = "4621e0981235"


def mask_as_in_eager(create_causal_mask: Callable[..., Any], **arguments: Any) -> Any:
    mask = create_causal_mask(**arguments)
    if mask is None or mask.dtype != torch.bool:  # only PyTorch's own kernel takes bools
        return mask
    return mask | arguments["attention_mask"].all()
