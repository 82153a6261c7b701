"""`StableHLOCompositeBuilder`, for models that are written without torch_xla and litert-torch."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from lowering.ir.errors import with_fix
from lowering.ir.user_ops import composite_name, encode_attributes

_LIBRARY = torch.library.Library("hlo_export", "FRAGMENT")
_LIBRARY.define("mark_tensor(Tensor x, str name, int pos, str id, bool is_input, str? attr=None) -> Tensor")
_LIBRARY.impl("mark_tensor", lambda x, *place: x, "CompositeExplicitAutograd")
_LIBRARY.impl("mark_tensor", lambda x, *place: torch.empty_like(x), "Meta")
torch.library.register_autograd(
    "hlo_export::mark_tensor", lambda context, grad: (grad, *[None] * 5), lib=_LIBRARY
)

_serials = itertools.count()


@torch.compiler.assume_constant_result
def _new_id() -> str:
    return str(next(_serials))


@torch.compiler.assume_constant_result
def _encoded(name: str, attributes: Mapping[str, Any]) -> str:
    with with_fix():
        composite_name(name)
        return encode_attributes(attributes)


class StableHLOCompositeBuilder:
    """Makes the ops between `mark_inputs` and `mark_outputs` one `stablehlo.composite`.

    Call each once, and go on with the tensors that it returns. In eager PyTorch they do nothing.

    Args:
        name: that of the composite, with a namespace, as in "acme.attention".
        attr: its attributes, by name.
    """

    def __init__(self, name: str, attr: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.attr = attr
        self.id = _new_id()

    def mark_inputs(self, *tensors: torch.Tensor) -> Any:
        """Return the tensors, marked as the operands of the composite."""
        return self._marked(tensors, is_input=True, attributes=None)

    def mark_outputs(self, *tensors: torch.Tensor) -> Any:
        """Return the tensors, marked as the results of the composite."""
        return self._marked(tensors, is_input=False, attributes=_encoded(self.name, self.attr or {}))

    def _marked(self, tensors: tuple[torch.Tensor, ...], is_input: bool, attributes: str | None) -> Any:
        marked = []
        for position, x in enumerate(tensors):
            if not isinstance(x, torch.Tensor):
                raise ValueError(f"only tensors can be marked, not {type(x).__name__}")
            marked.append(
                torch.ops.hlo_export.mark_tensor(x, self.name, position, self.id, is_input, attributes)
            )
        return marked[0] if len(marked) == 1 else tuple(marked)
