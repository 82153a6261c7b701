"""The builder that rules get, which also knows about ATen."""

from collections.abc import Callable
from typing import Any

import torch

from lowering.ir import Builder, Tensor, Unsupported
from lowering.ir.size_policy import ExamplePolicy, SizePolicy
from shape_inference import Condition, Size, SizeEnv


class Context(Builder):
    evaluate: Callable[..., Any]  # the dispatcher sets it

    def __init__(self, sizes: SizeEnv, policy: SizePolicy | None = None) -> None:
        super().__init__(sizes, policy or ExamplePolicy(checks_in_regions=True))
        self.mutations: dict[str, Tensor] = {}
        self.seed: Tensor | None = None  # a parameter, made when the first random op asks
        self.draws = 0
        self.writes: list[tuple[Any, dict[str, Any]]] = []  # each `Ref` that was written, as it was before
        self.signs_matter = True  # of singular vectors and eigenvectors, which are LAPACK's own choice
        self.on_reading_shape: Callable[[], None] | None = None  # called before C++ fixes a dynamic one
        self.marks: dict[Any, Any] = {}  # see `user_ops/marks.py`
        self.open_modules = 0  # the calls under way of modules that become composites or custom calls

    def checkpoint(self) -> Any:
        return super().checkpoint(), self.seed, self.draws, dict(self.marks), len(self.writes)

    def restore(self, checkpoint: Any) -> None:
        graph, self.seed, self.draws, marks, writes = checkpoint
        while len(self.writes) > writes:
            ref, fields = self.writes.pop()
            vars(ref).update(fields)
        self.marks = dict(marks)
        super().restore(graph)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Lower another ATen overload, by its rule or its decomposition."""
        return self.evaluate(op, args, kwargs)

    def holds_here(self, condition: Condition) -> bool:
        """Whether `condition` is proved for the sizes that get this far, past the model's own tests."""
        return self.sizes.proves(condition)

    def settled(self, size: Size) -> Size:
        """Return `size` as a number, if the model's own tests have left it only one value."""
        return size

    def branch(self, test: Condition | Tensor) -> bool:
        """The side that PyTorch's own code takes at a test on sizes, or on a bool scalar."""
        if isinstance(test, Tensor) or self.sizes.holds_for_example(test) is None:
            raise Unsupported("it branches on a size that depends on values")
        return self.decide(test)

    def mutate(self, argument: str, value: Tensor) -> None:
        """Overwrite the op's argument of that schema name, as batch norm does with its statistics."""
        self.mutations[argument] = value

    def random_key(self) -> Tensor:
        """An int64 scalar that differs for each random op of each call. Hash it to get random bits."""
        if self.in_region:
            raise Unsupported("random numbers are drawn inside control flow", "draw them outside")
        if self.seed is None:
            self.seed = self.parameter(torch.int64, ())
        self.draws += 1
        return self.seed + (self.draws - 1)
