"""Running one signature of an artifact and its reference side by side."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.report import count_ops
from hlo_export.capture import trees
from hlo_export.capture.eager import AsExported
from hlo_export.capture.substitutes import priming
from hlo_export.conversion import pipeline
from hlo_export.conversion.options import ConversionOptions
from hlo_export.errors import ExportError, VerificationError
from hlo_export.interface.coverage import Limit, format_dims
from hlo_export.interface.signature import SEED
from hlo_export.verification import divergence, inputs, reference
from hlo_export.verification.points import MOST_ELEMENTS, points
from hlo_export.verification.report import Report, Row, error_of, tolerance_for
from lowering.ir import dtypes
from lowering.passes.custom_calls import refuse_custom_calls
from lowering.passes.quantization import rounds_tensors

_FLOAT16_LIMIT, _INT8_LIMIT, _INT4_LIMIT = 0.02, 0.15, 0.25
_MADE_UP_LEEWAY = 2
_ROUNDED_TOLERANCE = 0.05  # where the model quantises, the last bit of a float can move a whole level
_CALLS_WITH_STATE = 3
_SIZES_IN_ORDERS = 4

Dims = Mapping[str, int]
Tensors = Sequence[torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Call:
    inputs: Tensors
    results: Tensors
    state: Mapping[str, torch.Tensor]  # after it
    numbers: Collection[int]  # the results that were Python's numbers


def limit_for(artifact: Any) -> float | None:
    """Return the loss that a file may have on real inputs, or None if the conversion did not quantise it."""
    description = getattr(artifact, "description", None)
    if description is None or not (description.quantization or description.grids):
        return None
    mode = description.quantization or ""
    if mode == "float16" and not description.grids:
        return _FLOAT16_LIMIT
    return _INT4_LIMIT if "int4" in mode else _INT8_LIMIT


def usual_tolerance(artifact: Any, program: Program | None) -> float | None:
    """Return that for made-up inputs, or None if it follows from each output's dtype."""
    if limit := limit_for(artifact):
        return limit * _MADE_UP_LEEWAY
    rounds = (
        rounds_tensors(program.polymorphic) if program else "QUANTIZE" in count_ops(artifact.file.packed())
    )
    return _ROUNDED_TOLERANCE if rounds else None


def fresh_parts(parts: Sequence[Any]) -> list[Any]:
    """Return some programs, or signatures of one file, with one new state between them."""
    first = parts[0].fresh()
    if isinstance(first, Program):
        return [part.with_state(first.shared_state) for part in parts]
    return [first[part.picked] if part.picked else first for part in parts]


class Comparison:
    def __init__(
        self,
        artifact: Any,
        program: Program | None,
        model: Any,
        example: Any,
        tolerance: float | None,
        owner: Any = None,
    ) -> None:
        """If `model` is a method, `owner` is its object."""
        self.artifact, self.program, self.signature = artifact, program, artifact.signature
        self.is_tflite = artifact is not program
        self.reference = reference.Reference(reference.as_module(model), program, owner)
        self.model = self.reference.model
        self.narrowed = self.is_tflite and artifact.description.narrowed
        self._given_tolerance = tolerance
        self.tolerance = usual_tolerance(artifact, program) if tolerance is None else tolerance
        self.is_random = any(spec.name == SEED for spec in self.signature.state)
        own = {spec.name for spec in self.signature.state} - {SEED}
        self.initial = {name: x for name, x in artifact.fresh().state.items() if name in own}
        if program:
            refuse_custom_calls(program.polymorphic)
        self.index_limits = inputs.index_limits(program.polymorphic) if program else {}
        self.example, self.examples = example, None
        if example is not None:
            tensors = self.signature.flatten(*example)
            self.examples = [self._moved(i, torch.as_tensor(x), 1, -1) for i, x in enumerate(tensors)]
        self._settings: priming.Settings = []
        if example is not None and self.model is not None:
            self._settings = priming.first_settings(self.model, example)
        self._opening: list[tuple[Comparison, Dims, Tensors]] = []  # the calls that come before its own
        self._as_exported = AsExported(example)
        self._first_mismatch: tuple[Dims, Tensors] | None = None
        self._failure: Exception | None = None  # the reference's last

    def run(self, earlier: Sequence["Comparison"] = ()) -> Report:
        """If the model fails at every size, as a decoder may, one of the `earlier` calls comes first."""
        rows = list(self._rows())
        for other in earlier:
            if all(row.error is None for row in rows):
                self._opening = [(other, *other.samples()[-1])]
                rows = list(self._rows())
        report = Report(rows, "XLA" if self.model is None else "PyTorch")
        if self._first_mismatch:
            lines = self._explain(*self._first_mismatch)
        elif all(row.error is None for row in report.rows):
            lines = [f"the model itself fails at every size: {self._failure}"]
        else:
            return report
        mismatch = VerificationError("\n  ".join(lines) + f"\n{report}")
        mismatch.report = report
        raise mismatch

    def _points(self) -> tuple[list[dict[str, int]], list[dict[str, int]]]:
        tensors = [x for op in self.program.polymorphic.main.ops for x in op.results] if self.program else []
        counts = [x.numel for x in tensors] + [math.prod(spec.shape) for spec in self.signature.inputs]
        return points(self.signature.sizes, counts, self.signature.coverage.paths)

    def _rows(self) -> Iterator[Row]:
        signature, coverage = self.signature, self.signature.coverage
        tried, too_large = self._points()
        for dims in tried:
            calls = self._first_valid(signature.shapes_at(dims), dims)
            skipped = Row(dims, None, f"the model raises {type(self._failure).__name__}", False)
            yield self._row(dims, calls) if calls else skipped
        yield from (Row(dims, None, "too large to try", False) for dims in too_large)
        if coverage.tests_values:
            yield from self._with_other_values(signature.sizes.examples)
        yield from map(self._unserved, coverage.limits)

    def _with_other_values(self, dims: Dims) -> Iterator[Row]:
        """Values that are all low or all high take the paths on which nothing, or everything, is kept."""
        usual = self._first_valid(self.signature.shapes_at(dims), dims)
        for label, tensors in inputs.extremes(usual[0].inputs) if usual else ():
            calls = self._reference(tensors)
            if calls and all(x.isfinite().all() for call in calls for x in call.results):
                row = self._row(dims, calls)
                yield dataclasses.replace(row, output=f"{row.output} ({label})")

    def _unserved(self, limit: Limit) -> Row:
        """Refusing a size is right where the model fails too."""
        dims, shapes = limit.fails_at or {}, limit.shapes
        if shapes is not None and self.model is not None:
            moved = self.signature.calling.channels_last
            shapes = [[s[0], *s[2:], s[1]] if i in moved else s for i, s in enumerate(shapes)]
            if max(map(math.prod, shapes)) <= MOST_ELEMENTS and not self._first_valid(shapes, None):
                return Row(dims, None, "refused, and the model fails too", True)
        return Row(dims, None, f"not served: needs {limit.needs}", False)

    # The reference

    def _first_valid(self, shapes: Sequence[Sequence[int]], dims: Dims | None) -> list[Call]:
        """`dims` is None for shapes that the artifact does not take."""
        limits = {} if dims is None else inputs.limits_at(self.index_limits, dims)
        attempts = inputs.attempts(self.signature.inputs, shapes, self.examples, limits)
        return next(filter(None, map(self._reference, attempts)), [])

    def _reference(self, tensors: Tensors, count: int = _CALLS_WITH_STATE) -> list[Call]:
        numbers = range(count if self.initial else 1)
        return self._reference_calls([inputs.shuffled(tensors, number) for number in numbers])

    def _reference_calls(self, sequence: Sequence[Tensors]) -> list[Call]:
        """Those of the calls that it gets through, as one whose cache is full does not."""
        calls = []
        references = [self.reference, *(other.reference for other, _, _ in self._opening)]
        with reference.session(references, self.initial) as session:
            for number, tensors in enumerate(sequence):
                try:
                    for other, _, given in self._opening if not number else ():
                        other.expected(session, given)
                    calls.append(self.expected(session, tensors))
                except Exception as error:
                    self._failure = error
                    break
        return calls

    def expected(self, session: reference.Session, tensors: Tensors) -> Call:
        """Make the next call of the reference."""
        call = session.callables[self.reference]
        if self.model is not None:
            call = functools.partial(self._as_exported.call, call)
        with priming.primed(self._settings):
            results = self._results(call, self._for_reference(tensors))
        if self.model is not None:
            results = [x for place, x in enumerate(results) if place not in self.signature.calling.dropped]
        state = {name: session.state(name) for name in self.initial}
        state = {name: x.detach().clone() for name, x in state.items() if torch.is_tensor(x)}
        numbers = {i for i, x in enumerate(results) if not torch.is_tensor(x)}
        return Call(tensors, [torch.as_tensor(x).detach().clone() for x in results], state, numbers)

    def samples(self) -> list[tuple[Dims, Tensors]]:
        """Return inputs at a few small sizes, without asking the reference, which may need earlier calls."""
        found = []
        for dims in self._points()[0][:_SIZES_IN_ORDERS]:
            shapes, limits = self.signature.shapes_at(dims), inputs.limits_at(self.index_limits, dims)
            valid = self._first_valid(shapes, dims)
            first = next(inputs.attempts(self.signature.inputs, shapes, self.examples, limits))
            found.append((bool(valid), dims, valid[0].inputs if valid else first))
        is_any_valid = any(is_valid for is_valid, _, _ in found)
        return [(dims, tensors) for is_valid, dims, tensors in found if is_valid or not is_any_valid]

    def _moved(self, position: int, x: torch.Tensor, source: int, destination: int) -> torch.Tensor:
        return x.movedim(source, destination) if position in self.signature.calling.channels_last else x

    def _for_reference(self, tensors: Tensors) -> list[torch.Tensor]:
        result = []
        for index, x in enumerate(tensors):
            if self.program:
                x = x.to(self.program.signature.inputs[index].dtype)
            elif self.narrowed and x.dtype == torch.int32:
                x = x.long()
            result.append(self._moved(index, x, -1, 1).clone(memory_format=torch.contiguous_format))
        return result

    def _results(self, run: Callable[..., Any], tensors: Tensors) -> list[Any]:
        args, kwargs = self.signature.arguments(tensors, self.example)
        leaves = trees.leaves(run(*args, **kwargs))
        numbers = [x for x in leaves if isinstance(x, torch.Tensor | int | float)]
        return numbers + [tensors[index] for index in self.signature.calling.mutated_inputs]

    # The artifact

    def _started(self) -> Any:
        """Return the artifact with a new state, after the calls that come before its own."""
        artifact, *others = fresh_parts([self.artifact, *(other.artifact for other, _, _ in self._opening)])
        for part, (other, _, given) in zip(others, self._opening, strict=True):
            other._results(part, [x.clone() for x in given])
        return artifact

    def _row(self, dims: Dims, calls: Sequence[Call]) -> Row:
        artifact = self._started()
        rows = []
        for number, call in enumerate(calls, 1):
            for row in self.differences(dims, artifact, call, self.is_random):
                label = f"{row.output}, call {number}" if number > 1 else row.output
                rows.append(dataclasses.replace(row, output=label))
        worst = max(rows, key=lambda row: (not row.ok, row.error), default=Row(dims, 0.0, "", True))
        if not worst.ok and self._first_mismatch is None:
            self._first_mismatch = dims, calls[0].inputs
        return worst

    def differences(self, dims: Dims, artifact: Any, call: Call, is_random: bool) -> Iterator[Row]:
        """Make the call on `artifact`. Once random numbers were drawn, only shapes can be compared."""
        try:
            results = list(self.paired(artifact, call))
        except ExportError as refusal:
            yield Row(dims, math.inf, str(refusal).partition("\n")[0], False)
            return
        for name, ours, theirs in results:
            yield self._difference(dims, name, ours, theirs, is_random)

    def paired(self, artifact: Any, call: Call) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Make the call on `artifact`, and yield each result and state by name, beside the reference's."""
        got = self._results(artifact, [x.clone() for x in call.inputs])
        if len(got) != len(call.results):
            raise ExportError(f"{len(got)} outputs, not {len(call.results)}")
        calling, specs = self.signature.calling, self.signature.inputs
        names = [*calling.output_names, *(specs[index].name for index in calling.mutated_inputs)]
        positions = [*range(len(specs), len(specs) + len(calling.output_names)), *calling.mutated_inputs]
        if len(names) != len(got):  # some outputs are constants, or are joined
            names, positions = [f"output {i}" for i in range(len(got))], [-1] * len(got)
        for i, (name, position) in enumerate(zip(names, positions, strict=True)):
            ours, theirs = torch.as_tensor(got[i]), call.results[i]
            if i in call.numbers and ours.is_floating_point():  # a plain 0 takes the type of the other paths
                theirs = theirs.to(ours.dtype)
            yield name, self._moved(position, ours, -1, 1), theirs
        state = artifact.state
        for name, theirs in call.state.items():
            yield f"the state {name}", state[name], theirs

    def _has_dtype_of(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        pair = dtypes.element_of(theirs.dtype), dtypes.element_of(ours.dtype)
        return ours.dtype == theirs.dtype or (self.narrowed and pair in dtypes.NARROW.items())

    def _difference(
        self, dims: Dims, name: str, ours: torch.Tensor, theirs: torch.Tensor, is_random: bool
    ) -> Row:
        error = error_of(ours, theirs)
        if is_random:
            name, error = f"{name} (random: shape only)", 0.0 if ours.numel() == theirs.numel() else error
        if not self._has_dtype_of(ours, theirs):
            error = math.inf
        limit = tolerance_for(ours.dtype) if self.tolerance is None else self.tolerance
        return Row(dims, error, name, error <= limit)

    def _explain(self, dims: Dims, tensors: Tensors) -> list[str]:
        opening = f"the results differ at {format_dims(dims)}" if dims else "the results differ"
        if self.program is None:
            return [opening, "to find the first op that diverges, convert with verify=True"]
        module, locations = divergence.tapped(self.program.polymorphic)
        taps = Program(module, "polymorphic" if self.is_tflite else self.program.dynamism)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                artifact = pipeline.convert({"taps": taps}, ConversionOptions()) if self.is_tflite else taps
                values = artifact(*self._for_reference(tensors))
        except ExportError as error:
            return [opening, str(error)]
        wanted: Any = collections.defaultdict(list)
        if self.model is None:
            for location, value in zip(locations, taps(*self._for_reference(tensors)), strict=True):
                wanted[location.op].append(value)
        else:
            wanted = divergence.eager_results(lambda: self._reference(tensors, count=1))
        if found := divergence.first_divergence(locations, values, wanted):
            return [f"{opening}: the first op that diverges is {found.op}", *found.excerpt()]
        verdict = "no single op is to blame: it is in a branch or a later call, or small errors add up"
        return [opening, verdict]
