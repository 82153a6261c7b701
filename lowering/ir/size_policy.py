"""What a builder does with the conditions that ops and rules put on sizes.

`Builder.require` has one meaning: the graph is right only at sizes where the condition holds. How that is
ensured depends on who builds the graph, so the builder hands each condition to a policy.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from lowering.ir.errors import Unsupported
from lowering.ir.ops import Attributes, OpDef
from shape_inference import Condition, Shape, format_condition

if TYPE_CHECKING:
    from lowering.ir.builder import Builder

B = TypeVar("B", bound="Builder")


def default_message(condition: Condition) -> str:
    return f"the sizes must satisfy {format_condition(condition)}"


class SizePolicy(abc.ABC, Generic[B]):
    @abc.abstractmethod
    def enforce(self, b: B, condition: Condition, message: str) -> None:
        """See to it that the graph is not used at sizes that break `condition`. `message` may be empty."""

    def enforce_op(self, b: B, op: OpDef, shapes: Sequence[Shape], attributes: Attributes) -> None:
        """Enforce what makes an op well formed. The builder calls this before it adds the op."""
        for condition in op.conditions(shapes, attributes):
            self.enforce(b, condition, "")


class ExamplePolicy(SizePolicy["Builder"]):
    """A condition that holds for the example becomes a constraint on the Dims, and any other is an error.

    One that depends on values is checked at run time. That is left out in a region unless
    `checks_in_regions`, since a region that a pass builds again has its checks already.
    """

    def __init__(self, *, checks_in_regions: bool = False) -> None:
        self._checks_in_regions = checks_in_regions

    def enforce(self, b: Builder, condition: Condition, message: str) -> None:
        if b.sizes.proves(condition):
            return
        message = message or default_message(condition)
        at_example = b.sizes.holds_for_example(condition)
        if at_example is None:
            if self._checks_in_regions or not b.in_region:
                b.check(b.truth(condition), message)
        elif at_example:
            b.sizes.require(condition, str(b.location))
        else:
            raise Unsupported(message)

    def enforce_op(self, b: Builder, op: OpDef, shapes: Sequence[Shape], attributes: Attributes) -> None:
        """Nothing is proved twice: these ops come from a graph that PyTorch or a front end has checked."""
