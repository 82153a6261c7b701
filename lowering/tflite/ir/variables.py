"""Keeping the state of a file inside the interpreter, in resource variables that all its signatures share."""

from collections.abc import Collection, Mapping

import numpy as np

from lowering.ir import Ports
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import RESOURCE, Subgraph, Value
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv


class Variables:
    def __init__(self, initial: Mapping[str, np.ndarray], profile: Profile) -> None:
        self._initial, self._profile = initial, profile
        e = Emitter(SizeEnv(), profile)
        for name, array in initial.items():
            self._write(e, name, e.constant(array.reshape(self._shape(name))))
        self._initializer = Subgraph([], e.nodes, [])

    def keep_inside(self, main: Subgraph, ports: Ports, unchanged: Collection[str]) -> Subgraph:
        """Return `main` with variables for the inputs and outputs that hold its state."""
        before, after = self._started(), Emitter(SizeEnv(), self._profile)
        inputs, outputs = ports.parameters(main.inputs), ports.results(main.outputs)
        read = {old: self._read(before, name, old.dtype) for name, old in inputs.state.items()}
        for name, new in outputs.state.items():
            if name not in unchanged:
                self._write(after, name, new)
        # The reads follow what needs no state, such as a barrier. The writes come last, so that a call which
        # fails a check changes nothing.
        nodes = main.nodes + after.nodes
        readers = (place for place, node in enumerate(nodes) if not read.keys().isdisjoint(node.inputs))
        first = min(next(readers, len(nodes)), len(main.nodes))
        for node in nodes:
            node.inputs = [read.get(value, value) for value in node.inputs]
        nodes[first:first] = before.nodes
        result = Subgraph(inputs._replace(state={}).flat(), nodes, outputs._replace(state={}).flat())
        result.prune()
        return result

    def reader(self) -> Subgraph:
        """Return a graph that gives the value of each variable."""
        e = self._started()
        return e.finish([], [self._read(e, name, array.dtype) for name, array in self._initial.items()])

    def writer(self) -> Subgraph:
        """Return a graph that takes a value for each variable."""
        e = self._started()
        inputs = [e.parameter(array.dtype, array.shape) for array in self._initial.values()]
        for name, value in zip(self._initial, inputs, strict=True):
            self._write(e, name, value)
        return Subgraph(inputs, e.nodes, [])

    def _started(self) -> Emitter:
        e = Emitter(SizeEnv(), self._profile)
        e.add_new("CALL_ONCE", [], []).subgraphs = {"initSubgraphIndex": self._initializer}
        return e

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._initial[name].shape or (1,)  # LiteRT would size a scalar's read late

    def _read(self, e: Emitter, name: str, dtype: np.dtype) -> Value:
        (stored,) = e.add_new("READ_VARIABLE", [_handle(e, name)], [(dtype, self._shape(name))]).outputs
        return e.reshape(stored, self._initial[name].shape)

    def _write(self, e: Emitter, name: str, value: Value) -> None:
        if not value.rank:  # `reshape` would look through the nodes before it, which may be quantised
            (value,) = e.add_new("RESHAPE", [value, e.integers([1])], [(value.dtype, (1,))]).outputs
        e.add_new("ASSIGN_VARIABLE", [_handle(e, name), value], [])


def _handle(e: Emitter, name: str) -> Value:
    return e.add_new("VAR_HANDLE", [], [(RESOURCE, ())], container="", sharedName=ascii(name)[1:-1]).outputs[
        0
    ]
