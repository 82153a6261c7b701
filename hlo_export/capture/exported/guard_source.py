"""The guards of an ExportedProgram, from their Python source."""

import ast
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from hlo_export.errors import CaptureError
from lowering.aten.internals import size_functions

_OPERATORS: Mapping[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.FloorDiv: size_functions.FloorDiv,
    ast.Mod: size_functions.PythonMod,
    ast.Div: size_functions.FloatTrueDiv,
    ast.Pow: lambda base, power: sympy.Pow(base, power, evaluate=bool(base.free_symbols)),
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
}
_FUNCTIONS: Mapping[str, Any] = {
    "max": size_functions.Max,
    "min": size_functions.Min,
    "sym_max": size_functions.Max,
    "sym_min": size_functions.Min,
    "abs": sympy.Abs,
    "floor": size_functions.FloorToInt,
    "ceil": size_functions.CeilToInt,
    "trunc": size_functions.TruncToInt,
    "round": size_functions.RoundToInt,
    "float": size_functions.ToFloat,
    "sym_float": size_functions.ToFloat,
}


def sizes_of(traced: Any) -> list[Any]:
    numbers = traced.shape if isinstance(traced, torch.Tensor) else [traced]
    return [n.node.expr if isinstance(n, torch.SymInt) else sympy.S(n) for n in numbers]


def parse_guard(source: str, named: Mapping[str, Any]) -> sympy.Basic:
    """A guard's Python source comes from a file, so it is read and never run."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return sympy.S(value)
            case ast.Name(id="L"):
                return named
            case ast.Subscript(value=ast.Call(func=ast.Attribute(value=owner, attr="size")), slice=axis):
                return sizes_of(visit(owner))[ast.literal_eval(axis)]
            case ast.Call(func=ast.Attribute(value=owner, attr="stride")):
                return visit(owner).stride()
            case ast.Call(func=ast.Attribute(value=owner, attr="storage_offset")):
                return number(visit(owner).storage_offset())
            case ast.Subscript(value=owner, slice=key):
                return number(visit(owner)[ast.literal_eval(key)])
            case ast.Attribute(value=owner, attr=attribute) if not attribute.startswith("_"):
                return number(getattr(visit(owner), attribute))
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](visit(left), visit(right))
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](visit(operand))
            case ast.BoolOp(op=op, values=values):
                return _OPERATORS[type(op)](*map(visit, values))
            case ast.Compare(left=left, ops=ops, comparators=others):
                sides = [visit(side) for side in (left, *others)]
                return sympy.And(*(_OPERATORS[type(op)](*sides[i : i + 2]) for i, op in enumerate(ops)))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
                return _FUNCTIONS[name](*map(visit, arguments))
        raise KeyError(type(node).__name__)

    def number(value: Any) -> Any:
        return sizes_of(value)[0] if isinstance(value, int | torch.SymInt) else value

    if "._base.stride()" in source or "._base.storage_offset()" in source:
        return sympy.true  # it concerns the tensor that the example was a view of
    try:
        return visit(ast.parse(source, mode="eval").body)
    except (LookupError, SyntaxError, TypeError, ValueError, AttributeError, RecursionError) as error:
        fix = "fix: pass the module itself, with example inputs"
        raise CaptureError(
            f"the ExportedProgram has a guard that cannot be enforced: {source[:200]}\n  {fix}"
        ) from error
