"""Verifying a file that the conversion has quantised.

Its rounding is judged on real inputs, by the measure of its report. At the other sizes those inputs are tiled
or cropped. That makes them less real, so there the limit is wider.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hlo_export.artifacts.tflite.report import OutputQuality, Quantization
from hlo_export.capture.samples import tiled
from hlo_export.conversion import assessment, samples
from hlo_export.conversion.quality import Outputs, Yardstick, caches_of, counted_axes
from hlo_export.conversion.quantization import CALIBRATED
from hlo_export.errors import ExportError
from hlo_export.verification.comparison import Call, Comparison, Dims, Tensors, limit_for
from hlo_export.verification.report import Row
from lowering.ir import dtypes

_LEEWAY_BESIDE_REAL = 3  # a crop to the smallest size can triple the error of a real picture
_GROSS = 0.5
_LEAST_LABELS = 32  # of one call on made-up inputs; among fewer, a near tie would decide


class QuantizedComparison(Comparison):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        limit = limit_for(self.artifact) if self._given_tolerance is None else self._given_tolerance
        assert limit is not None and self.tolerance is not None
        self._limit, self._made_up_limit = limit, self.tolerance
        self._source, self._real = self._real_inputs()
        if self._real and self._given_tolerance is None:
            self._made_up_limit = min(_LEEWAY_BESIDE_REAL * limit, _GROSS)
        # Later outputs show what the errors of these matter, so they only have to be roughly right.
        self._carried = caches_of(self.signature, self.artifact.signatures)
        self._carried |= {f"the state {name}" for name in self.initial}
        self._counted = counted_axes(self.signature)
        self._lists = set(self._counted)  # the outputs whose rows come and go
        self._sizes: dict[str, float] = {}  # the root mean square of each output on the real inputs
        self._worst: OutputQuality | None = None  # on the real inputs, if it is over the limit

    def _real_inputs(self) -> tuple[str, list[Tensors]]:
        """Return an example that `verify` was given, or else the samples, or else the export's example."""
        origin = self.program.origin if self.program else None
        is_own_example = self.example is not None and not self._is_example_of(origin)
        outcome = self.artifact.quantization
        calls = outcome.samples.get(self.artifact.picked, ()) if outcome else ()
        if calls and not is_own_example:
            return "the samples", [[dtypes.to_torch(x) for x in arrays] for arrays in calls]
        is_made_up = not all(map(samples.has_real_example, self.artifact.signatures.values()))
        if self.examples is None or (is_made_up and not is_own_example):
            return "", []
        arrays = list(map(dtypes.to_numpy, self.examples))
        try:
            self.artifact.feed(arrays)
        except ExportError:  # as a refined program refuses the example's size
            return "", []
        return ("the example", [self.examples]) if samples.holds_values(arrays) else ("", [])

    def _is_example_of(self, origin: Any) -> bool:
        if origin is None or origin.example is None:
            return False
        pairs = zip(*(self.signature.flatten(*each) for each in (self.example, origin.example)), strict=True)
        return all(np.array_equal(dtypes.to_numpy(x), dtypes.to_numpy(y)) for x, y in pairs)

    def _rows(self) -> Iterator[Row]:
        real_rows = [] if self.is_random else list(self._real_rows())
        yield from real_rows
        yield from super()._rows()
        if not real_rows:
            yield Row({}, None, "real inputs: there are no samples, and no example with real values", True)

    def _real_rows(self) -> Iterator[Row]:
        calls = self._reference_calls(self._real)
        if not calls:
            return
        artifact = self._started()
        actual: list[Outputs] = []
        expected: list[Outputs] = []
        for call in calls:
            try:
                results = list(self.paired(artifact, call))
            except ExportError:  # the rows of the sizes say why
                return
            actual.append({name: dtypes.to_numpy(ours) for name, ours, _ in results})
            expected.append({name: dtypes.to_numpy(theirs) for name, _, theirs in results})
        if any(each.keys() != expected[0].keys() for each in expected):
            return
        for name in expected[0]:
            self._sizes[name] = max(_root_mean_square(each[name]) for each in expected)
        qualities = Yardstick(expected, self._counted).measure(actual)
        qualities = [each for each in qualities if each.name not in self._carried]
        for quality in sorted(qualities, key=lambda each: each.loss):
            if quality.added is not None:
                self._lists.add(quality.name)
            if not self._accepts(quality):
                self._worst = quality
        for quality in qualities:
            yield Row({}, quality.loss, str(quality), self._accepts(quality), inputs=self._source)
        if self._worst and self._first_mismatch is None:
            self._first_mismatch = {}, calls[0].inputs

    def _accepts(self, quality: OutputQuality) -> bool:
        return quality.loss <= self._limit and not quality.is_gone

    def _first_valid(self, shapes: Sequence[Sequence[int]], dims: Dims | None) -> list[Call]:
        if self._real and dims is not None:
            tensors = [tiled(x, shape) for x, shape in zip(self._real[-1], shapes, strict=True)]
            if calls := self._reference(tensors):
                return calls
        return super()._first_valid(shapes, dims)

    def _with_other_values(self, dims: Dims) -> Iterator[Row]:
        description = self.artifact.description
        if description.quantization not in CALIBRATED and not description.grids:  # or else they saturate
            yield from super()._with_other_values(dims)

    def _difference(
        self, dims: Dims, name: str, ours: torch.Tensor, theirs: torch.Tensor, is_random: bool
    ) -> Row:
        if is_random or not self._has_dtype_of(ours, theirs) or ours.ndim != theirs.ndim:
            return super()._difference(dims, name, ours, theirs, is_random)
        got, wanted = dtypes.to_numpy(ours), dtypes.to_numpy(theirs)
        if name in self._lists:
            counted_axis = self._counted[name][0] if name in self._counted else None
            sizes = enumerate(zip(got.shape, wanted.shape, strict=True))
            fits = all(
                a == b or (counted_axis is not None and axis >= counted_axis) for axis, (a, b) in sizes
            )
            if self._real or not fits:
                return Row(dims, 0.0 if fits else math.inf, f"{name} (shape only)", fits)
        elif got.shape != wanted.shape:
            return Row(dims, math.inf, name, False)
        qualities = Yardstick([{name: wanted}], self._counted).measure([{name: got}])
        if not qualities:
            return Row(dims, 0.0, name, True)
        task = self.signature.task
        if task and task.takes_pictures and not self._real and not qualities[0].is_gone:
            return Row(
                dims, 0.0, f"{name} (shape only)", True
            )  # in noise no class wins, so scores swing widely
        error = self._made_up_error(qualities[0], wanted)
        limit = self._made_up_limit
        generates = any(each.generation for each in self.artifact.signatures.values())  # from made-up caches
        if (generates or name in self._carried) and self._given_tolerance is None:
            limit = _GROSS
        return Row(dims, error, name, error <= limit)

    def _made_up_error(self, quality: OutputQuality, wanted: np.ndarray) -> float:
        """One small call says little about parts and labels, and its result may be near zero by chance."""
        if quality.is_gone and not self._real:
            return max(quality.loss, 1.0)
        if quality.error is None:
            return quality.loss if wanted.size >= _LEAST_LABELS else 0.0
        size = _root_mean_square(wanted)
        usual = self._sizes.get(quality.name, 0.0)
        if size >= usual or not math.isfinite(quality.error):
            return quality.error
        return quality.error * size / usual

    def _explain(self, dims: Dims, tensors: Tensors) -> list[str]:
        if self._worst is None:
            hint = "the inputs were made up; real ones, as samples or an example, may fare better"
            return super()._explain(dims, tensors) + ([] if self._real else [hint])
        outcome = self.artifact.quantization or Quantization("")
        return [
            f"on {self._source}, the file loses more than {self._limit:.0%}: {self._worst}",
            *assessment.advice(outcome, self.artifact.description.target),
            "or pass a larger tolerance= to verify, if that is good enough",
        ]


def _root_mean_square(x: np.ndarray) -> float:
    sizes = np.abs(x).astype(np.float64)
    sizes = sizes[sizes < 1e30]  # masks are left out
    return float(np.sqrt(np.square(sizes).mean())) if sizes.size else 0.0
