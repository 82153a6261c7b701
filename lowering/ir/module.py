"""A whole program: a graph, and names for what it takes and returns."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lowering.ir.calling import Calling
from lowering.ir.graph import Graph, Tensor
from lowering.ir.printing import format_module
from lowering.ir.verifier import verify_module
from shape_inference import SizeEnv

T = TypeVar("T")


class Parameters(NamedTuple, Generic[T]):
    inputs: list[T]
    state: dict[str, T]
    extra: list[T]

    def flat(self) -> list[T]:
        return [*self.inputs, *self.state.values(), *self.extra]


class Results(NamedTuple, Generic[T]):
    outputs: list[T]
    state: dict[str, T]  # the new values
    mutated: dict[int, T]  # the new values of inputs, by their place
    extra: list[T]

    def flat(self) -> list[T]:
        return [*self.outputs, *self.state.values(), *self.mutated.values(), *self.extra]


@dataclass(frozen=True)
class Ports:
    """The only place that knows the order of `@main`'s parameters and results."""

    inputs: Sequence[str]
    state: Sequence[str]
    outputs: Sequence[str]
    mutated: Sequence[int]

    def parameters(self, flat: Iterable[T]) -> Parameters[T]:
        rest = iter(flat)
        inputs = [next(rest) for _ in self.inputs]
        return Parameters(inputs, {name: next(rest) for name in self.state}, list(rest))

    def results(self, flat: Iterable[T]) -> Results[T]:
        rest = iter(flat)
        outputs = [next(rest) for _ in self.outputs]
        state = {name: next(rest) for name in self.state}
        return Results(outputs, state, {place: next(rest) for place in self.mutated}, list(rest))


@dataclass(eq=False)
class Module:
    main: Graph
    sizes: SizeEnv
    inputs: Sequence[str]
    calling: Calling
    state: Mapping[str, np.ndarray] = field(default_factory=dict)  # the first value of each
    extra: Sequence[str] = ()  # parameters that a pass added, such as the padded forms' true shapes
    metadata: dict[str, str] = field(default_factory=dict)  # kept as module attributes

    def __str__(self) -> str:
        return format_module(self)

    def verify(self) -> None:
        verify_module(self)

    @classmethod
    def bare(cls, main: Graph, sizes: SizeEnv) -> "Module":
        calling = Calling.flat(len(main.parameters), len(main.results))
        return cls(main, sizes, calling.positional, calling)

    @property
    def ports(self) -> Ports:
        return Ports(self.inputs, list(self.state), self.calling.output_names, self.calling.mutated_inputs)

    @property
    def parameters(self) -> Parameters[Tensor]:
        return self.ports.parameters(self.main.parameters)

    @property
    def results(self) -> Results[Tensor]:
        return self.ports.results(self.main.results)

    @property
    def parameter_names(self) -> list[str]:
        return [*self.inputs, *self.state, *self.extra]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Return the constants that have names, by those."""
        constants = (op.attributes for op in self.main.walk() if op.name == "constant")
        return {constant["name"]: constant["value"] for constant in constants if constant["name"]}

    def with_state_names(self, names: Mapping[str, str]) -> "Module":
        """Return the module with these new names for its state, by the old."""
        return dataclasses.replace(self, state={names.get(name, name): x for name, x in self.state.items()})

    def returning(self, results: Sequence[Tensor], calling: Calling) -> "Module":
        """Return the part of the module that computes these results."""
        main = Graph(self.main.parameters, self.main.ops, list(results))
        main.prune()
        return dataclasses.replace(self, main=main, calling=calling)
