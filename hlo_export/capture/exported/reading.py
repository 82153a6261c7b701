"""The Dims and the guards of an ExportedProgram that the user made, or loaded from a file."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from hlo_export.capture.exported.guard_source import parse_guard, sizes_of
from hlo_export.capture.internals import guard_sources
from hlo_export.capture.naming import argument_names
from hlo_export.errors import Unsupported
from lowering.aten.fx.locations import is_users
from lowering.aten.fx.nodes import recorded
from lowering.aten.internals import hints_of, pytree
from lowering.aten.numbers.symbols import Symbols
from lowering.aten.refs import leaves_of
from lowering.ir import Location
from shape_inference import DimRange, Shape, Size, SizeEnv, any_of, eq, le, names_in
from shape_inference.conditions import condition_names
from shape_inference.regions import Region


@dataclasses.dataclass(frozen=True)
class Guard:
    claim: sympy.Basic
    location: Location
    is_about_layout: bool = False  # or so it seems


@dataclasses.dataclass
class Trace:
    dims: list[DimRange]
    shapes: list[Shape | None]  # of each input leaf
    symbols: dict[sympy.Basic, Size]  # PyTorch's, in terms of the Dims
    guards: list[Guard]
    knows_origins: bool  # a saved program no longer tells which guards are the model's own


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensor, symbolic int or constant for each leaf of the call."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    given = ((node, spec.arg) for node, spec in specs if spec.kind.name == "USER_INPUT")
    return [getattr(argument, "value", node.meta.get("val")) for node, argument in given]


def _shape_env_of(inputs: Sequence[Any]) -> Any:
    numbers = (n for x in inputs for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt))
    return next((number.node.shape_env for number in numbers), None)


def adopt(program: ExportedProgram) -> Trace:
    inputs = user_inputs(program)
    shape_env, symbols = _shape_env_of(inputs), Symbols(sizes := SizeEnv())
    traced = [x if isinstance(x, torch.Tensor | torch.SymInt) else None for x in inputs]
    for name, x in zip(program.graph_signature.user_inputs, traced, strict=False):
        for axis, size in enumerate(() if x is None else sizes_of(x)):
            for unknown in (each for each in size.free_symbols if not symbols.knows(each)):
                own_name = sizes.fresh_name(_users_name(shape_env, unknown) or f"{name}_{axis}")
                symbols.bind(unknown, sizes.declare(_range_of(program, shape_env, size, unknown, own_name)))
    for old in getattr(shape_env, "replacements", ()):
        if str(old).startswith("s") and symbols.knows(new := shape_env.replace(old)):
            symbols.bind(old, symbols.size(new))
    shapes = [None if x is None else tuple(map(symbols.size, sizes_of(x))) for x in traced]
    guards = _guards(program, shape_env, inputs, symbols)
    knows_guards = bool(getattr(shape_env, "guards", ()))
    return Trace(list(sizes.dims.values()), shapes, symbols.known, guards, knows_guards)


def _users_name(shape_env: Any, name: sympy.Symbol) -> str | None:
    """PyTorch keeps the Dims' names only until the program is saved."""
    for source in shape_env.var_to_sources.get(name, ()):
        text = source.name() if callable(source.name) else source.name
        found = shape_env.source_name_to_debug_name.get(text, getattr(source, "source_name", ""))
        if found.isidentifier() and not re.fullmatch(r"s\d+", found):
            return found
    return None


def _range_of(
    program: ExportedProgram, shape_env: Any, axis: Any, name: sympy.Symbol, own_name: str
) -> DimRange:
    """The range of the `axis` is the declared one; that of the root of a derived Dim starts at 2."""
    stated = {str(key): span for key, span in program.range_constraints.items()}
    scale, offset = axis.coeff(name), axis.subs(name, 0)
    if not (str(axis) in stated and scale.is_Integer and offset.is_Integer and scale > 0):
        axis, scale, offset = name, 1, 0
    span = stated.get(str(axis)) or shape_env.var_to_range[name]
    low = max(-((int(offset) - int(span.lower)) // int(scale)), 0)
    high = (int(span.upper) - int(offset)) // int(scale) if span.upper < 2**62 else None
    return DimRange(own_name, low, high, int(hints_of(shape_env).get(name, max(low, 2))))


def _guards(program: ExportedProgram, shape_env: Any, inputs: list[Any], symbols: Symbols) -> list[Guard]:
    guards = []
    for guard in getattr(shape_env, "guards", ()):
        frame = guard.sloc.framework_loc
        if hasattr(frame, "filename") and is_users(frame.filename):
            guards.append(Guard(guard.expr, Location("", frame.filename, frame.lineno)))
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    named = {**dict(zip(argument_names(program), args, strict=False)), **kwargs}
    for name in argument_names(program):  # `*inputs` is listed as inputs_0, inputs_1...
        stem, _, number = name.rpartition("_")
        if number == "0":
            named.setdefault(stem, args[argument_names(program).index(name) :])
    fakes = [x for node in program.graph.nodes for x in leaves_of(recorded(node)) if torch.is_tensor(x)]
    axes = {size for fake in fakes for size in sizes_of(fake)}
    named = {"args": args, "kwargs": kwargs, **named}
    claims = [parse_guard(source, named) for source in guard_sources(program)]
    claims += [] if claims else [guard.expr for guard in getattr(shape_env, "guards", ())]
    for claim in (part for each in claims for part in sympy.And.make_args(each)):
        if claim is not sympy.true:
            guards.append(Guard(claim, Location(), _is_about_layout(claim, axes, symbols)))
    return guards


def _is_about_layout(claim: Any, axes: set[sympy.Basic], symbols: Symbols) -> bool:
    """Strides mean nothing on an axis of size 1, so PyTorch's guards on them fail only where there is one."""
    try:
        condition = symbols.condition(claim)
        sizes = {symbols.size(axis) for axis in axes if axis.free_symbols and symbols.knows(axis)}
    except Unsupported:
        return False
    sizes = {size for size in sizes if names_in(size) and names_in(size) <= condition_names(condition)}
    ones, empty = [eq(size, 1) for size in sizes], [le(size, 0) for size in sizes]
    region = Region(symbols.sizes)
    return region.proves(any_of(condition, *ones, *empty)) and not region.proves(any_of(condition, *empty))
