"""The entry point."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export import verification
from hlo_export.artifacts.program import Origin, Program, check_dynamism
from hlo_export.capture.declarations import declare
from hlo_export.capture.exported.lowering import capture_program
from hlo_export.capture.pipeline import capture_model
from hlo_export.errors import CaptureError
from lowering.ir.stages import stage


def export_to_stablehlo(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dynamism: str = "polymorphic",
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    verify: bool = False,
    trust_small_sizes: bool = False,
) -> Program:
    """Export `model` to StableHLO, valid for every size that `dynamic_shapes` allows.

    Args:
        model: a module, or an ExportedProgram, which brings its own inputs and shapes.
        args, kwargs: example inputs. They may be left out where `dynamic_shapes` spells out every axis.
        dynamic_shapes: as for `torch.export.export`.
        dynamism: "polymorphic", "bounded" or "padded".
        rules: lowerings or decompositions, by op, for this call only.
        verify: compare the program with PyTorch across the ranges.
        trust_small_sizes: let an ExportedProgram serve axes of size 0 and 1, at which it was never traced.

    Warns:
        SizeLimitWarning: some of the declared sizes are not served.

    Raises:
        CaptureError: the model cannot be traced for the declared sizes.
        LoweringError: some ops cannot be converted; it lists them all.
        VerificationError: `verify` found a mismatch.
    """
    check_dynamism(dynamism)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise CaptureError("an ExportedProgram has its shapes already; leave out dynamic_shapes")
        with stage("export"):
            module, shared = capture_program(model, rules, trust_small_sizes)
        example = model.example_inputs if not args and not kwargs else (args or (), kwargs or {})
    elif isinstance(model, torch.nn.Module):
        declared = declare(model, args, kwargs, dynamic_shapes)
        with stage("export"):
            module, shared = capture_model(model, declared, rules)
        example = declared.call(declared.leaves)
    else:
        raise CaptureError(
            f"the model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    program = Program(module, dynamism, Origin(model, example, shared.names, shared.check))
    if verify:
        verification.verify(program)
    return program
