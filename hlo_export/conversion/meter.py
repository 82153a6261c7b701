"""A float file in which an extra input switches on the rounding of any ops, to measure what that costs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Self, TypeAlias

import numpy as np

from hlo_export.artifacts.tflite.description import PaddedAxes
from hlo_export.conversion.draft import Draft, file_of_one
from hlo_export.conversion.quality import Counted, Outputs, Yardstick, counted_axes, worst_loss
from hlo_export.conversion.samples import MOST_MEASURED, Feed, spread, while_they_fit
from hlo_export.interface.signature import Signature
from lowering.ir.names import claim
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Node, Value
from lowering.tflite.ir.grids import Grid
from lowering.tflite.quant.plan import QuantizationPlan
from lowering.tflite.quant.probe import Probe
from lowering.tflite.quant.weights import channel_axis, weight_of
from shape_inference import evaluate

Switch: TypeAlias = tuple[Node, str]  # an op, and how it rounds: `probe.INTEGER`, or a mode for its weight

_MOST_WORK = 1e12  # products over all the runs for one set of shares, which is about a minute on one core
_ELEMENT_WORK = 50  # what it costs to write and switch an element, in products
_OP_WORK = 1e5  # and to start an op
_RUINED = 10.0  # larger losses say no more, and infinite ones could not be compared


@dataclasses.dataclass(frozen=True)
class Subject:
    """One stored signature, and some calls to it."""

    entry: tables.Entry
    signature: Signature
    padded_axes: PaddedAxes
    feeds: Sequence[Feed]

    @classmethod
    def of(cls, draft: Draft, key: str, feeds: Sequence[Feed]) -> Self:
        about = draft.description
        names = {bucket.signature: name for name, each in about.buckets.items() for bucket in each.buckets}
        name = names.get(key, key)
        return cls(draft.entries[key], about.signatures[name], about.padded_axes.get(name, {}), feeds)

    def outputs(self, found: Outputs) -> Outputs:
        """Return the results of a run as a caller gets them: in floats, and without padding. State counts."""
        flat = []
        for name, x in zip(self.entry.output_names, self.entry.main.outputs, strict=True):
            flat.append(x.grid.dequantize(found[name]) if isinstance(x.grid, Grid) else found[name])
        results = self.signature.ports.results(flat)
        for (place, axes), counts in zip(self.padded_axes.items(), results.extra, strict=False):
            sizes = dict(zip(axes, map(int, counts.flat), strict=True))
            padded = results.outputs[place]
            results.outputs[place] = padded[tuple(slice(sizes.get(axis)) for axis in range(padded.ndim))]
        names = [*self.signature.ports.outputs, *self.entry.output_names[len(results.outputs) :]]
        return dict(zip(names, results._replace(extra=[]).flat(), strict=False))

    def work(self, feed: Feed) -> float:
        """Return roughly how many products a call takes."""
        given = sum(x.size for x in feed.values())
        usual = sum(map(self._typical_size, self.entry.main.inputs))
        return self._typical_work * max(given, 1) / max(usual, 1) + _OP_WORK * len(self.entry.main.nodes)

    @functools.cached_property
    def _typical_work(self) -> float:
        total = 0
        for node in self.entry.main.nodes:
            each = _ELEMENT_WORK
            if (weight := weight_of(node)) and node.code != "EMBEDDING_LOOKUP":
                each += self._typical_size(weight) // weight.shape[channel_axis(node)]
            total += each * sum(map(self._typical_size, node.outputs))
        return total

    @functools.cached_property
    def _typical_dims(self) -> dict[str, int]:
        return tables.example_values(self.entry.sizes)

    def _typical_size(self, x: Value) -> int:
        return math.prod(max(evaluate(size, self._typical_dims), 0) for size in x.shape)


_Run: TypeAlias = Callable[[Feed, Collection[Switch]], Outputs]


class Meter:
    def __init__(self, subject: Subject, run: _Run, feeds: Sequence[Feed]) -> None:
        self._subject = subject
        self._run = run
        self._counted: Counted = counted_axes(subject.signature)
        self._exact = while_they_fit(run(feed, ()) for feed in feeds)
        self._feeds = feeds[: len(self._exact)]
        self._yardstick = Yardstick(self._exact, self._counted)

    @classmethod
    def of(cls, subject: Subject, plan: QuantizationPlan, switches: Sequence[Switch]) -> Self:
        entry = subject.entry
        places = {switch: place for place, switch in enumerate(switches)}
        name = claim("switches", set(entry.input_names), lambda count: "switches" + "_" * count)
        main = Probe(plan, places).subgraph(entry.main)
        file = file_of_one(dataclasses.replace(entry, main=main, input_names=[*entry.input_names, name]))
        runner = file.runner()
        file.forget_path()

        def run(feed: Feed, switched_on: Collection[Switch]) -> Outputs:
            on = np.zeros(len(places), np.float32)
            on[[places[switch] for switch in switched_on]] = 1
            return subject.outputs(runner.run("main", {**feed, name: on}))

        return cls(subject, run, spread(subject.feeds, MOST_MEASURED))

    def loss(self, switches: Collection[Switch]) -> float:
        found = [self._run(feed, switches) for feed in self._feeds]
        return min(worst_loss(self._yardstick.measure(found)), _RUINED)

    @property
    def affordable_runs(self) -> int:
        """It follows from the model and not from the clock, so that a conversion repeats on any machine."""
        return int(_MOST_WORK / sum(map(self._subject.work, self._feeds)))

    def on_hardest_calls(self, switches: Collection[Switch], least: int) -> "Meter":
        """Return a meter that is quick enough to try each switch, on the calls that they hurt most."""
        count = max(least, len(self._feeds) * self.affordable_runs // len(switches))
        if count >= len(self._feeds):
            return self
        losses = [
            worst_loss(Yardstick([exact], self._counted).measure([self._run(feed, switches)]))
            for feed, exact in zip(self._feeds, self._exact, strict=True)
        ]
        hardest = np.argsort(losses, kind="stable")[-count:]
        return Meter(self._subject, self._run, [self._feeds[place] for place in hardest])
