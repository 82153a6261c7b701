"""The entry point."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export import verification
from hlo_export.artifacts.program import Origin, Program, check_dynamism
from hlo_export.capture.declarations import declare
from hlo_export.capture.exported.lowering import capture_program
from hlo_export.capture.pipeline import capture_model
from hlo_export.errors import CaptureError
from hlo_export.interface.coverage import warn_caller
from lowering.aten.dispatch import RulesAndUserOps
from lowering.ir.stages import stage


def export_to_stablehlo(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dynamism: str = "polymorphic",
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    composites: Mapping[Any, Any] | None = None,
    custom_calls: Mapping[Any, Any] | Iterable[Any] | None = None,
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
        composites: by op or module class, the name of the `stablehlo.composite` that each call becomes, or a
            pair of that name and its attributes.
        custom_calls: likewise for `stablehlo.custom_call`. A list of ops or namespaces keeps their own names.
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
    rules = RulesAndUserOps(rules, composites, custom_calls)
    if isinstance(model, ExportedProgram):
        if rules.user_ops.classes:
            raise CaptureError(
                "an ExportedProgram has no modules left to pick by class; pass the module itself"
            )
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
    for name in rules.user_ops.missing_from(module.main):
        warn_caller(UserWarning(f"nothing became {name!r}: no result comes from a call of that op or class"))
    program = Program(module, dynamism, Origin(model, example, shared.names, shared.check))
    if verify:
        verification.verify(program)
    return program
