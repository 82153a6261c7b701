"""Telling the user which line limits a Dim, and what to declare instead."""

import keyword
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from hlo_export.capture.declarations import Declaration
from hlo_export.capture.roots import Root, named_modules
from hlo_export.capture.torchscript.internals import core_of, methods_of
from hlo_export.capture.tracing.guards import Constraint
from hlo_export.errors import CaptureError, SizeLimitWarning
from lowering.ir import Location
from shape_inference import Requirement, Shape, Size, format_condition, substitute
from shape_inference.conditions import condition_names
from shape_inference.settlement import Settlement
from shape_inference.solving import linear_form


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _excerpt(requirement: Requirement) -> list[str]:
    return Location.parse(requirement.origin).excerpt()


def _variable(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in ("Dim", "dynamic_shapes") else name


def _working_declaration(declared: Declaration, settled: Settlement) -> list[str]:
    used: dict[str, None] = {}

    def axis(size: Size) -> _Code:
        form = linear_form(size)
        if form is None:
            return _Code("Dim.DYNAMIC")
        name, scale, offset = form
        used[name] = None
        code = _variable(name) if scale == 1 else f"{scale} * {_variable(name)}"
        if offset:
            code += f" + {offset}" if offset > 0 else f" - {-offset}"
        return _Code(code)

    def entry(leaf: Any, shape: Shape | None) -> Any:
        sizes = {i: substitute(size, settled.replaced) for i, size in enumerate(shape or ())}
        dynamic = {i: size for i, size in sizes.items() if not isinstance(size, int)}
        if not isinstance(leaf, torch.Tensor):
            return _Code("Dim.DYNAMIC") if dynamic else None
        return {i: axis(size) for i, size in dynamic.items()} or None

    shapes = declared.like_dynamic_shapes(list(map(entry, declared.leaves, declared.shapes)))
    lines = []
    for dim in map(settled.sizes.dims.__getitem__, used):
        bounds = f", min={dim.min}" if dim.min else ""
        bounds += "" if dim.max is None else f", max={dim.max}"
        lines.append(f'{_variable(dim.name)} = Dim("{dim.name}"{bounds})')
    return [*lines, f"dynamic_shapes = {shapes!r}"]


def refusal(
    declared: Declaration,
    settled: Settlement,
    requirements: Sequence[Requirement],
    constraints: Sequence[Constraint],
) -> CaptureError:
    lines = []
    reasons = {constraint.origin: constraint.reason for constraint in constraints}
    for requirement in dict.fromkeys(requirements):
        names = sorted(condition_names(requirement.condition) & declared.dims.keys())
        if not names:
            continue
        allowed = " and ".join(
            f"{declared.unnamed[name][0]} to vary" if name in declared.unnamed else str(declared.dims[name])
            for name in names
        )
        needed = format_condition(requirement.condition)
        lines.append(f"the model needs {needed}, but dynamic_shapes allows {allowed}")
        reason = reasons.pop(requirement.origin, "").replace("fix: ", "or: ")
        lines += [f"  {line}" for line in (*_excerpt(requirement), *reason.splitlines())]
    lines.append("  fix: change that line, or declare:")
    lines += [f"    {line}" for line in _working_declaration(declared, settled)]
    return CaptureError("\n".join(lines))


def warn_of_fixed_axis(where: str, size: int, cause: Requirement) -> None:
    message = f"{where} is Dim.AUTO, but the model fixes it to {size}"
    warnings.warn("\n  ".join([message, *_excerpt(cause)]), SizeLimitWarning, stacklevel=5)


def _reads_training(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        forward = methods_of(core_of(module)).get("forward")
        graph = forward and forward.graph
        reads = [] if graph is None else graph.findAllNodes("prim::GetAttr")
        return any(node.s("name") == "training" for node in reads)
    return "training" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())


def warn_of_training_mode(model: Root) -> None:
    for name, module in named_modules(model):
        if getattr(module, "training", False) and _reads_training(module):  # a frozen module has no mode
            kind = getattr(module, "original_name", type(module).__name__)
            what = f"{name} ({kind})" if name else kind
            message = f"{what} is in training mode, and is exported so; call model.eval() first"
            warnings.warn(message, stacklevel=4)
            return
