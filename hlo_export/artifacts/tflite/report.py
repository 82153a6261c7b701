"""What is in a file, and how much of it XNNPACK or the GPU runs."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowering.tflite import packages

_MOST_LISTED = 8  # outputs or layers in one row


@dataclass(frozen=True)
class SparedLayer:
    """One that calibrated integers would have hurt most."""

    name: str
    mode: str  # what it got instead
    error: float  # of the outputs, with only this layer on integers


@dataclass(frozen=True)
class LayerShare:
    name: str
    error: float  # of the outputs, with only this layer quantised


@dataclass(frozen=True)
class OutputQuality:
    """How one output compares with the float model's. What does not apply to it is None."""

    name: str
    error: float | None = None  # relative, in the L2 norm
    part: str = ""  # the channels with the largest error, if they differ much in range from the others
    part_error: float | None = None
    labels: float | None = None  # the share of best classes, or of integers, that agree
    found: float | None = None  # the share of confident results, such as detections, that are found again
    added: float | None = None  # the share of confident results that the float model does not have
    is_gone: bool = False  # whether it, or a part of it, no longer depends on the input

    @property
    def largest_error(self) -> float:
        return max(self.error or 0.0, self.part_error or 0.0)

    @property
    def loss(self) -> float:
        """The worst of its figures, as a share that is 0 for the float model."""
        misses = [1 - share for share in (self.labels, self.found) if share is not None]
        return max(self.largest_error, self.added or 0.0, *misses)

    def __str__(self) -> str:
        figures = [
            self.error is not None and f"error {self.error:.2g}",
            self.part_error is not None and f"{self.part_error:.2g} in {self.part}",
            self.labels is not None and f"{self.labels:.1%} of labels agree",
            self.found is not None and f"{self.found:.1%} of results found again",
            bool(self.added) and f"{self.added:.1%} added",
        ]
        return f"{self.name} ({', '.join(text for text in figures if text)})"


@dataclass(frozen=True)
class Quantization:
    """Only the conversion knows the float model, so a loaded file has just the mode."""

    mode: str
    float_bytes: int | None = None
    measured_on: str | None = None
    outputs: Sequence[OutputQuality] = ()
    spared: Sequence[SparedLayer] = ()
    # Some of the samples, as flat inputs by signature. `verify` runs them again.
    samples: Mapping[str, Sequence[Sequence[Any]]] = field(default_factory=dict, repr=False, compare=False)
    measure_layers: Callable[[], Sequence[LayerShare]] = field(default=tuple, repr=False, compare=False)

    @property
    def error(self) -> float | None:
        """The largest relative L2 error of an output, or of a part of one, against the float model's."""
        errors = [each.largest_error for each in self.outputs if each.error is not None]
        return max(errors, default=None)

    @functools.cached_property
    def layers(self) -> Sequence[LayerShare]:
        """The quantised layers, the most harmful first. Measuring them waits until they are asked for."""
        return self.measure_layers()

    def describe(self, size: int) -> str:
        if self.float_bytes is None:
            return self.mode
        if self.measured_on is None:
            outcome = "error not measured: there are no samples, and no example with real values"
        elif not self.outputs:
            outcome = f"error not measured: the model gives no results on {self.measured_on}"
        else:
            worst = max(self.outputs, key=lambda each: each.loss)
            is_plain = worst.loss == self.error
            outcome = f"relative error {self.error:.2g}" if is_plain else f"worst output {worst}"
            outcome += f" on {self.measured_on}"
        return f"{self.mode}, {size / self.float_bytes:.2f} of the float size, {outcome}"

    def to_json(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("mode", "float_bytes", "error", "measured_on")}
        lists: dict[str, Sequence[Any]] = {
            "outputs": self.outputs,
            "spared": self.spared,
            "layers": self.layers,
        }
        return plain | {key: list(map(dataclasses.asdict, items)) for key, items in lists.items()}


@dataclass(frozen=True)
class Report:
    """`ops` covers the whole file; delegation covers the first signature, less its loops and branches."""

    bytes: int
    ops: Mapping[str, int]
    partitions: int
    undelegated: Mapping[str, int]  # the ops that XNNPACK left, but for those below
    undelegated_integer: Mapping[str, int]  # on shapes, indices and masks
    late_shape: str | None
    quantization: Quantization | None
    limits: Sequence[str] = ()  # where the file serves less than was declared
    target: str = "cpu"
    accelerator: str = "cpu"  # the one that the delegation is of
    buckets: Sequence[str] = ()  # the static signatures that stand for dynamic ones
    suits_weight_cache: bool = True  # whether XNNPACK's cache of packed weights can tell them all apart

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, quantization=None))
        return fields | {"quantization": self.quantization and self.quantization.to_json()}

    def __str__(self) -> str:
        about = self.quantization or Quantization("")
        rows = {
            "size": f"{self.bytes:,} bytes",
            "quantization": self.quantization and self.quantization.describe(self.bytes),
            "outputs": _first_of(sorted(about.outputs, key=lambda each: -each.loss)),
            "layers' shares": with_shares(about.layers),
            **{
                f"kept in {mode}": with_shares([each for each in about.spared if each.mode == mode])
                for mode in ("float", "dynamic_int8")
            },
            "ops": _listed(self.ops),
            "target": self.target != "cpu" and self.target,
            "buckets": "; ".join(self.buckets),
            f"{'GPU' if self.accelerator == 'gpu' else 'XNNPACK'} partitions": str(self.partitions),
            "undelegated": _listed(self.undelegated),
            "undelegated, on integers": _listed(self.undelegated_integer),
            "sized while running": self.late_shape and f"from {self.late_shape}",
            "weight cache": not self.suits_weight_cache and "unsafe, since XNNPACK would confuse two weights",
            "limits": "; ".join(self.limits),
        }
        return "\n".join(f"{label}: {text}" for label, text in rows.items() if text)


def with_shares(layers: Sequence[LayerShare | SparedLayer]) -> str:
    return _first_of([f"{each.name} ({each.error:.2g})" for each in layers])


def _first_of(items: Sequence[object]) -> str:
    rest = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + rest


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(sorted(names)).most_common())


def count_ops(model: Any) -> dict[str, int]:
    """For a packed `Model`."""
    names = packages.enum_names(packages.schema().BuiltinOperator)
    codes = [names[model.OperatorCodes(i).BuiltinCode()] for i in range(model.OperatorCodesLength())]
    subgraphs = map(model.Subgraphs, range(model.SubgraphsLength()))
    operators = (each.Operators(i) for each in subgraphs for i in range(each.OperatorsLength()))
    return _counted(codes[operator.OpcodeIndex()] for operator in operators)


def delegation(nodes: Sequence[Mapping[str, Any]]) -> tuple[int, dict[str, int], dict[str, int]]:
    """The number of partitions, and the two kinds of ops outside them."""
    partitions = [node for node in nodes if node["op_name"] == "DELEGATE"]
    left = {node["index"]: node for node in nodes if node["op_name"] != "DELEGATE"}
    makers = {int(tensor): node for node in left.values() for tensor in node["outputs"]}
    for partition in partitions:
        inputs, pending = set(map(int, partition["inputs"])), list(map(int, partition["outputs"]))
        while pending:
            tensor = pending.pop()
            if tensor not in inputs and tensor in makers and makers[tensor]["index"] in left:
                pending += map(int, left.pop(makers[tensor]["index"])["inputs"])
    kinds: tuple[list[str], list[str]] = [], []
    for node in left.values():
        is_integer = all(kind.__name__ in ("int32", "int64", "bool") for kind in node["result_types"])
        kinds[is_integer].append(node["op_name"])
    return len(partitions), _counted(kinds[0]), _counted(kinds[1])
