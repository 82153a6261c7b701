"""The Dims and the guards of an ExportedProgram that the user made, or loaded from a file."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from hlo_export.capture.exported.guard_source import parse_guard, sizes_of
from hlo_export.capture.exported.stock import is_stock
from hlo_export.capture.internals import guard_sources
from hlo_export.capture.naming import argument_names
from lowering.aten.fx.locations import is_users
from lowering.aten.fx.nodes import recorded
from lowering.aten.internals import hints_of, pytree
from lowering.aten.numbers.symbols import Symbols
from lowering.aten.refs import leaves_of
from lowering.ir import Location
from shape_inference import DimRange, Shape, Size, SizeEnv


@dataclasses.dataclass(frozen=True)
class Guard:
    claim: sympy.Basic
    location: Location


@dataclasses.dataclass
class Trace:
    dims: list[DimRange]
    shapes: list[Shape | None]  # of each input leaf
    symbols: dict[sympy.Basic, Size]  # PyTorch's, in terms of the Dims
    guards: list[Guard]
    tests_no_size: bool  # whether that is known of the model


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
    tests_no_size = is_stock(program)
    guards = _filled_axes(program, inputs) if tests_no_size else _guards(program, shape_env, inputs, symbols)
    return Trace(list(sizes.dims.values()), shapes, symbols.known, guards, tests_no_size)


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
    named = {"args": args, "kwargs": kwargs, **named}
    claims = [parse_guard(source, named) for source in guard_sources(program)]
    claims += [] if claims else [guard.expr for guard in getattr(shape_env, "guards", ())]
    parts = [part for each in claims for part in sympy.And.make_args(each) if part is not sympy.true]
    guards += [Guard(part, Location()) for part in parts]
    # An artifact takes its inputs by value, so it has no such numbers.
    of_memory = {name for x in inputs for name in _memory_symbols(x) if not symbols.knows(name)}
    return [guard for guard in guards if of_memory.isdisjoint(guard.claim.free_symbols)]


def _memory_symbols(x: Any) -> set[sympy.Basic]:
    numbers = [*x.stride(), x.storage_offset()] if torch.is_tensor(x) and x.layout == torch.strided else []
    return {name for number in numbers for name in sizes_of(number)[0].free_symbols}


def _filled_axes(program: ExportedProgram, inputs: Sequence[Any]) -> list[Guard]:
    """That no op shrinks an axis to nothing, which is where PyTorch's own layers stop being valid."""
    fakes = [x for node in program.graph.nodes for x in leaves_of(recorded(node)) if torch.is_tensor(x)]
    given = {size for x in inputs if torch.is_tensor(x) for size in sizes_of(x)}
    axes = dict.fromkeys(size for fake in fakes for size in sizes_of(fake) if size.free_symbols)
    return [Guard(sympy.Ge(size, 1, evaluate=False), Location()) for size in axes if size not in given]
