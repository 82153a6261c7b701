"""Exporting a sample and comparing each target with eager PyTorch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import hlo_export
from shape_inference import evaluate
from tests.harness import gpu

from .gradients import Gradients
from .samples import Sample, copies, resized

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-7, torch.complex128: 1e-7}
FLOAT32_TOLERANCE = 1e-4
ROUNDING_ALLOWANCE = 8

Inputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""
    resized: bool = False  # whether a second size was compared too


class NotCaptured(Exception):
    """Plain torch.export cannot trace the sample either. For gradients: the forward pass is refused."""


def _automatic(sample: Sample) -> Any:
    return (tuple({i: torch.export.Dim.AUTO for i, n in enumerate(x.shape) if n} for x in sample.inputs),)


def _export(sample: Sample, always_counts: bool) -> hlo_export.Program:
    """With every axis dynamic that can be, or else with fixed sizes."""
    for dynamic_shapes in (_automatic(sample), None) if sample.inputs else (None,):
        try:
            return hlo_export.export_to_stablehlo(
                sample, copies(sample.inputs), dynamic_shapes=dynamic_shapes
            )
        except Exception:
            is_last_try = dynamic_shapes is None
            if (is_last_try and always_counts) or _torch_captures(sample, dynamic_shapes):
                raise
    raise NotCaptured


def _torch_captures(sample: Sample, dynamic_shapes: Any) -> bool:
    try:
        torch.export.export(sample, copies(sample.inputs), dynamic_shapes=dynamic_shapes)
    except Exception:
        return False
    return True


def _other_dims(own: dict[str, int], grow_first: bool) -> Iterator[dict[str, int]]:
    """Every Dim changed at once, and then each by itself."""
    changes: list[Callable[[int], int]] = [lambda n: max(n - 1, 1), lambda n: 2 * n, lambda n: n + 1]
    changes = changes[::-1] if grow_first else changes
    for names in [list(own), *([name] for name in own)]:
        candidates = (own | {name: change(own[name]) for name in names} for change in changes)
        yield from (dims for dims in candidates if dims != own)


def _other_inputs(sample: Sample, program: hlo_export.Program, grow_first: bool) -> Inputs | None:
    """Inputs of another size that both eager and the program's declared shapes admit."""
    if sample.name == "_segment_reduce":
        return None  # eager's kernel crashes on lengths that do not fit the data
    if sample.name in ("resize_", "resize_as_"):
        return None  # eager leaves what it adds uninitialised
    module = program.polymorphic
    for dims in _other_dims(program.signature.solver.solve([x.shape for x in sample.inputs]), grow_first):
        shapes = [[evaluate(size, dims) for size in x.shape] for x in module.main.parameters]
        inputs = [resized(x, shape) for x, shape in zip(sample.inputs, shapes, strict=False)]
        try:
            sample(*copies(inputs))
        except Exception:
            continue
        try:
            program.refine(*inputs)
        except hlo_export.ShapeError:
            continue
        return inputs
    return None


def _within_rounding(actual: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """For ill-conditioned samples: whether the error against float64 is of the order of eager's own."""
    if not actual.shape == expected.shape == exact.shape or actual.dtype != expected.dtype:
        return False
    finite = expected.isfinite() & exact.isfinite()
    if not (actual.is_floating_point() or actual.is_complex()) or not finite.any():
        return False
    same_elsewhere = actual[~finite].isclose(expected[~finite], equal_nan=True).all()
    ours, eagers = ((x - exact)[finite].abs().max() for x in (actual, expected))
    return bool(same_elsewhere and ours <= ROUNDING_ALLOWANCE * eagers)


def _in_double(sample: Sample, inputs: Inputs) -> list[Any] | None:
    wider = {torch.complex64: torch.complex128}
    try:
        return sample(
            *(
                x.double() if x.is_floating_point() else x.to(wider.get(x.dtype, x.dtype))
                for x in copies(inputs)
            )
        )
    except Exception:
        return None


def _difference(sample: Sample, inputs: Inputs, actual: list[Any], is_gpu: bool) -> str:
    expected = sample(*copies(inputs))
    if len(actual) != len(expected):
        return f"{len(actual)} results in place of {len(expected)}"
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            ours, theirs = (
                torch.as_tensor(ours or 0).to(torch.cdouble),
                torch.tensor(theirs or 0).to(torch.cdouble),
            )
        inexact = theirs.is_floating_point() or theirs.is_complex()
        tolerance = TOLERANCES.get(theirs.dtype, FLOAT32_TOLERANCE) if inexact else 0
        if is_gpu and ours.shape == theirs.shape:
            ours = ours.to(theirs.dtype).where(theirs.isfinite(), theirs)
            tolerance = max(tolerance, gpu.TOLERANCE) if inexact else 0
        try:
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            exact = _in_double(sample, inputs)
            if not (
                exact and isinstance(exact[i], torch.Tensor) and _within_rounding(ours, theirs, exact[i])
            ):
                return f"result {i} for {[list(x.shape) for x in inputs]}: {' '.join(str(error).split())}"
    return ""


def _failure(error: Exception, at_export: bool) -> Verdict:
    if at_export and isinstance(error, hlo_export.ExportError) and "on the GPU:" not in str(error):
        return Verdict("refused", str(error).splitlines()[0])
    return Verdict("crashes", f"{type(error).__name__}: {error}"[:500])


class Trial:
    """One export of a sample, which serves every target."""

    def __init__(self, sample: Sample, grow_first: bool = False, always_counts: bool = False) -> None:
        """Without `always_counts`, a sample that torch.export fails on too raises `NotCaptured`."""
        self.sample, self.grow_first = sample, grow_first
        self.failure: Verdict | None = None
        try:
            self.program = self._exported(always_counts)
        except NotCaptured:
            raise
        except Exception as error:
            self.failure = _failure(error, at_export=True)

    def _exported(self, always_counts: bool) -> hlo_export.Program:
        return _export(self.sample, always_counts)

    @functools.cached_property
    def input_sets(self) -> list[Inputs]:
        return self._inputs_for(self.program)

    def _inputs_for(self, program: hlo_export.Program) -> list[Inputs]:
        other = _other_inputs(self.sample, program, self.grow_first)
        return [self.sample.inputs] if other is None else [self.sample.inputs, other]

    def verdict(self, target: str) -> Verdict:
        if self.failure:
            return self.failure
        input_sets = [list(map(gpu.finite, self.sample.inputs))] if target == "gpu" else self.input_sets
        try:
            if target == "gpu":
                run = gpu.on_gpu(self.program.refine(*input_sets[0]))
            else:
                run = hlo_export.to_tflite(self.program) if target == "tflite" else self.program
        except Exception as error:
            return _failure(error, at_export=True)
        try:
            for inputs in input_sets:
                if difference := _difference(self.sample, inputs, run(*copies(inputs)), target == "gpu"):
                    return Verdict("wrong", difference)
        except Exception as error:
            return _failure(error, at_export=False)
        return Verdict("passes", resized=len(input_sets) > 1)


class GradientTrial(Trial):
    """It counts where the forward pass converts, and must serve the second size that is picked for that."""

    sample: Gradients

    def _exported(self, always_counts: bool) -> hlo_export.Program:
        step = self.sample
        try:
            self.forward = _export(step.sample, always_counts=True)
        except hlo_export.ExportError:
            raise NotCaptured from None
        self.input_sets = self._inputs_for(self.forward)
        dynamic_shapes = _automatic(step) if self.forward.signature.solver.sources else None
        program = hlo_export.export_to_stablehlo(step, copies(step.inputs), dynamic_shapes=dynamic_shapes)
        try:
            program.signature.solver.solve([x.shape for x in self.input_sets[-1]])
        except hlo_export.ShapeError:
            raise hlo_export.ExportError(
                "its gradient does not serve all the sizes of its forward pass"
            ) from None
        return program
