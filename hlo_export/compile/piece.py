"""One piece of a compiled graph at run time: its lowerings, and the call that picks one."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from hlo_export.compile import report
from hlo_export.compile.accelerator import AcceleratorRunner
from hlo_export.compile.host import HostRunner
from hlo_export.compile.layouts import Layout
from hlo_export.compile.lowered import Lowered, foreign_nodes, lower
from hlo_export.compile.partition import Part
from hlo_export.compile.symbols import GraphSymbols, value_at
from hlo_export.errors import ExportError, InputError
from hlo_export.runtime.xla.placement import accelerator_for
from lowering.aten.fx.nodes import recorded
from lowering.aten.refs import leaves_of
from lowering.ir import Location, Obstacle

_Run = Callable[[Mapping[str, int], Sequence[torch.Tensor]], Sequence[torch.Tensor]]
_MOST_LOWERINGS = 32
_TOKEN = torch.empty(0, dtype=torch.float32, device="cpu")  # traced for an effect token, but passed as None
_SCALAR_DTYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    fallback: bool = True
    rules: Mapping[Any, Callable[..., Any]] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "CompileOptions":
        if unknown := given.keys() - {"fallback", "rules"}:
            raise ExportError(f"the stablehlo backend has the options fallback and rules, not {min(unknown)}")
        if not isinstance(given.get("fallback", True), bool):
            raise ExportError(f"the option fallback must be True or False, not {given['fallback']!r}")
        return cls(**given)


class Piece(torch.nn.Module):
    def __init__(
        self, part: Part, symbols: GraphSymbols, weights: Collection[Node], options: CompileOptions
    ) -> None:
        super().__init__()
        self._part, self._symbols, self._options = part, symbols, options
        fakes = {node: recorded(node) for node in part.inputs + part.outputs}
        self._layouts = {n: Layout.of(x, symbols) for n, x in fakes.items() if isinstance(x, torch.Tensor)}
        positions = {node: position for position, node in enumerate(part.inputs)}
        tensors = [node for node in part.inputs if node in self._layouts]
        self._tensors = [(positions[node], self._layouts[node]) for node in tensors]
        self._weights = [position for position, node in enumerate(tensors) if node in weights]
        self._results = [(self._layouts[node], fakes[node].device) for node in part.outputs]

        given = {name: source for name, source in symbols.sources.items() if source.node in positions}
        kinds = {name: _SCALAR_DTYPES.get(type(recorded(source.node))) for name, source in given.items()}
        self._scalars = {name: dtype for name, dtype in kinds.items() if dtype}
        self._dims = tuple(name for name in given if name not in self._scalars)
        self._names = list(map(str, self._dims))
        self._readers = [(given[n], positions[given[n].node]) for n in (*self._dims, *self._scalars)]

        values = leaves_of([recorded(node) for node in part.origins])
        devices = (x.device for x in values if isinstance(x, torch.Tensor))
        self._device = next((each for each in devices if each.type == "xla" or accelerator_for(each)), None)
        self._lowerings: list[tuple[Lowered, _Run | None]] = []
        self._lock = threading.Lock()

    def survey(self) -> dict[Node, Obstacle]:
        """Lower the piece for the traced call, and give the nodes that stand in the way."""
        if foreign := foreign_nodes(self._part):
            return foreign
        lowered = self._lower(list(map(self._symbols.example, self._dims)))
        if not lowered.obstacles:
            self._add(lowered)
        return lowered.obstacles

    def _lower(self, values: Sequence[int]) -> Lowered:
        """For every size if the rules allow it, else for this one."""
        dims = dict(zip(self._dims, values, strict=True))
        common = self._part, self._symbols, dims, self._scalars, self._layouts, self._options.rules or {}
        on_device = self._device is not None and self._device.type != "cpu"
        may_generalise = dims and not any(lowered.fixed for lowered, _ in self._lowerings)
        if may_generalise and not (lowered := lower(*common, static=False, on_device=on_device)).obstacles:
            return lowered
        return lower(*common, static=True, on_device=on_device)

    def _add(self, lowered: Lowered) -> tuple[Lowered, _Run | None]:
        run: _Run | None = None
        if lowered.obstacles:
            report.fall_back(lowered.obstacles.values(), self._options.fallback)
        elif self._device is None:
            run = HostRunner(lowered.module, self._weights).run
        elif self._device.type != "xla":
            run = AcceleratorRunner(lowered.module, self._device).run
        else:
            from hlo_export.compile.device import DeviceRunner

            run = DeviceRunner(lowered.module, self._device).run
        self._lowerings = [*self._lowerings[1 - _MOST_LOWERINGS :], (lowered, run)]
        return lowered, run

    def forward(self, *args: Any) -> Sequence[Any]:
        numbers = [source.read(args[position]) for source, position in self._readers]
        values = tuple(numbers[: len(self._dims)])
        dims = dict(zip(self._names, values, strict=True))
        with self._lock:
            found = next((each for each in self._lowerings if each[0].serves(dims)), None)
            lowered, run = found or self._add(self._lower(values))
        if run is None:
            return self._part.module(*args)
        inputs = [args[i].permute(each.order) if each.is_permuted else args[i] for i, each in self._tensors]
        inputs = [_TOKEN if x is None else x for x in inputs]
        for number, dtype in zip(numbers[len(values) :], self._scalars.values(), strict=True):
            inputs.append(torch.tensor(number, dtype=dtype, device="cpu"))
        if lowered.is_random:
            inputs.append(_seed(self._device))
        try:
            results = run({} if lowered.fixed else dims, inputs)
        except InputError:
            raise
        except ExportError as error:  # XLA compiles only now, and may refuse what was lowered
            report.fall_back([Obstacle(Location(), str(error))], self._options.fallback)
            self._lowerings = [(each, None if each is lowered else other) for each, other in self._lowerings]
            return self._part.module(*args)

        def evaluate(expression: Any) -> int:
            return value_at(expression, self._dims, values)

        return [
            layout.restore(x if self._device is None else x.to(device), evaluate)
            for x, (layout, device) in zip(results, self._results, strict=True)
        ]


def _seed(device: torch.device | None) -> torch.Tensor:
    """Drawn from PyTorch's generator for the device, so that seeding it makes a run repeatable."""
    halves = torch.randint(2**31 - 1, (2,), device=device or "cpu")
    return halves[0] * 2**31 + halves[1]
