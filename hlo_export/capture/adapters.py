"""Merging a PEFT adapter into the weights that it adapts."""

import copy
import sys
from typing import Any

from hlo_export.errors import ExportError


def merged(model: Any) -> Any:
    """Return a plain model that computes what a `PeftModel` does, and leave that one as it is.

    Any other model is returned itself.
    """
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return model
    config = model.active_peft_config
    refusal = f"a {config.peft_type.value} adapter cannot be merged into its model's weights"
    if config.is_prompt_learning:
        raise ExportError(f"{refusal}\n  fix: train one that can, such as LoRA")
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in twin.modules():
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            # Merging writes in place, and the weight may also be tied to another layer's.
            base = module.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):
                setattr(base, name, copy.deepcopy(weight))
    try:
        return twin.merge_and_unload().train(model.training)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise ExportError(f"{refusal}: {error}") from error
