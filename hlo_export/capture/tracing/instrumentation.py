"""Rewriting bytecode, so that an instruction's operands first pass through a function of ours.

Python lets no object answer `type(x)`, `x is y` or a dict's lookup for itself. So the model's code gets a
hook in front of each such instruction. The instruction stays, and takes the operands that the hook returns.
This file, `flow.py` and `rewinding.py` alone know how CPython's instructions differ from 3.11 to 3.14.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, cast

from bytecode import BinaryOp, Bytecode, Compare, Instr
from bytecode.instr import InstrLocation

from hlo_export.capture.tracing.flow import CodeKey, key_of
from hlo_export.capture.tracing.rewinding import with_points

Hooks = Mapping[str, Callable[..., Sequence[Any]]]  # by the kind of observation; see `_observation`

_MARK = "<instrumented by hlo_export>"
_EXTRA_STACK = 6
_IS_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HAS_SPEC = 4  # a flag of FORMAT_VALUE
_HAS_NULL_ABOVE_CALLEE = sys.version_info >= (3, 13)

# For each instruction: the kind of observation, and how many operands it takes from the stack.
_SIMPLE = {
    "IS_OP": ("identity", 2),
    "CONTAINS_OP": ("membership", 2),
    "BINARY_SUBSCR": ("lookup", 2),
    "DELETE_SUBSCR": ("delete", 2),
    "STORE_SLICE": ("store_slice", 3),
    "GET_ITER": ("loop", 1),
    "LIST_EXTEND": ("extend", 1),
    "STORE_SUBSCR": ("store", 3),
    "BINARY_SLICE": ("slice", 3),
    "MATCH_KEYS": ("contents", 2),
    **dict.fromkeys(("GET_LEN", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"), ("iteration", 1)),
    **dict.fromkeys(("TO_BOOL", "UNARY_NOT"), ("truth", 1)),
    "CHECK_EXC_MATCH": ("except", 1),
    "DICT_MERGE": ("keywords", 1),
    "FORMAT_WITH_SPEC": ("format", 2),
}
# These add to a container that lies deeper in the stack.
_ADDING = {
    "SET_ADD": ("add", 1),
    "MAP_ADD": ("add", 2),
    "SET_UPDATE": ("update", 1),
    "DICT_UPDATE": ("update", 1),
}
_SET_OPERATORS = ("AND", "OR", "XOR", "SUBTRACT", "ADD")  # a `Counter` has the last


@dataclasses.dataclass(frozen=True, eq=False)
class _Hook:
    """A constant of the new code. `operands @ hook` calls it the same way in every Python."""

    function: Callable[..., Sequence[Any]]

    def __rmatmul__(self, operands: tuple[Any, ...]) -> Sequence[Any]:
        return self.function(*operands)[::-1]  # unpacking pushes the last one first


def is_instrumented(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is _MARK


def instrumented(code: CodeType, hooks: Hooks, rewound: Collection[CodeKey] = ()) -> CodeType:
    """Return `code`, and the functions that it defines, with a hook at each observation in `hooks`.

    Those that are `rewound` also get the hooks of `rewinding.py`.
    """
    instructions = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    rewritten: list[Any] = []
    previous = ""
    for item in instructions:
        if not isinstance(item, Instr):
            rewritten.append(item)
            continue
        # The package writes a column past 127 in a way that makes CPython overrun a buffer, so none is kept.
        item.location = InstrLocation(item.lineno, item.lineno, None, None)  # type: ignore[arg-type]
        if isinstance(item.arg, CodeType):
            item.arg = instrumented(item.arg, hooks, rewound)
        # In older Pythons a call is up to three instructions, and nothing may come between them.
        parts: list[Instr] = []
        while item.name == "CALL" and getattr(rewritten[-1], "name", "") in ("KW_NAMES", "PRECALL"):
            parts.insert(0, rewritten.pop())
        for name, *arg in _hook_before(item, previous, hooks):
            rewritten.append(Instr(name, *arg, location=item.location))
        rewritten += [*parts, *_without_method_shortcut(item)]
        if item.name not in ("KW_NAMES", "PRECALL"):
            previous = item.name
    can_rewind = key_of(code) in rewound and not code.co_flags & _IS_ASYNC
    instructions[:] = with_points(code, rewritten, hooks) if can_rewind else rewritten
    result = instructions.to_code(
        stacksize=code.co_stacksize + _EXTRA_STACK, compute_exception_stack_depths=False
    )
    return result.replace(co_consts=(*result.co_consts, _MARK))


def _hook_before(item: Instr, previous: str, hooks: Hooks) -> Iterator[tuple[Any, ...]]:
    """Yield the instructions that pass the operands of `item` through their hook."""
    if depth := _callee_depth(item, previous):
        swap = [("SWAP", depth)] if depth > 1 else []
        if item.name == "CALL_FUNCTION_EX" and "star" in hooks:
            yield from (("COPY", depth), ("COPY", depth - _HAS_NULL_ABOVE_CALLEE))
            yield from (*_through(hooks["star"], 2), ("POP_TOP",), ("POP_TOP",))
        yield from (*swap, *_through(hooks["call"], 1), *swap)
    elif item.name in _ADDING and _ADDING[item.name][0] in hooks:
        kind, count = _ADDING[item.name]
        yield ("COPY", cast(int, item.arg) + count)
        yield from _through(hooks[kind], count + 1)
        yield ("POP_TOP",)
    else:
        kind, count = _observation(item, previous)
        if kind in hooks and count:
            yield from _through(hooks[kind], count)


def _through(function: Callable[..., Sequence[Any]], count: int) -> list[tuple[Any, ...]]:
    return [
        ("BUILD_TUPLE", count),
        ("LOAD_CONST", _Hook(function)),
        ("BINARY_OP", BinaryOp.MATRIX_MULTIPLY),
        ("UNPACK_SEQUENCE", count),
    ]


def _observation(item: Instr, previous: str) -> tuple[str, int]:
    """Return what `item` observes and its count of operands, which is 0 if it observes nothing."""
    name = item.name
    arg: Any = item.arg
    if name in _SIMPLE:
        return _SIMPLE[name]
    if name.endswith("_NONE") and "JUMP" in name:
        return "none", 1
    if "JUMP" in name and "_IF_" in name and sys.version_info < (3, 13):  # later ones have TO_BOOL in front
        return "truth", 1
    if name == "POP_TOP" and previous == "PUSH_EXC_INFO":  # a bare `except`
        return "handler", 1
    if name == "COMPARE_OP":
        is_equality = Compare(arg).name.startswith(("EQ", "NE"))
        return "equality" if is_equality else "order", 2
    if name == "BINARY_OP":
        operator = BinaryOp(arg).name.removeprefix("INPLACE_")
        if operator == "SUBSCR":
            return "lookup", 2
        if operator == "REMAINDER":
            return "percent", 2
        return "set_operator", 2 if operator in _SET_OPERATORS else 0
    if name == "FORMAT_VALUE" and arg & _HAS_SPEC:
        return "format", 2
    if name == "BUILD_SET":
        return "new_set", arg
    if name == "BUILD_MAP":
        return "new_dict", 2 * arg
    if name == "LOAD_ATTR" and (arg[-1] if isinstance(arg, tuple) else arg) == "__class__":
        return "class", 1
    return "", 0


def _callee_depth(item: Instr, previous: str) -> int:
    """Return how deep in the stack the function lies that `item` calls, or 0 if it calls none."""
    count: Any = item.arg
    if item.name == "CALL_FUNCTION_EX":
        has_keywords = sys.version_info >= (3, 14) or count & 1
        count = 2 if has_keywords else 1
    elif item.name == "CALL_KW":
        count += 1
    elif item.name != "CALL":
        return 0
    if _HAS_NULL_ABOVE_CALLEE:
        return count + 2
    # A decorator or a comprehension is called with its argument in the usual place of the function.
    if count == 0 and previous in ("CALL", "MAKE_FUNCTION", "GET_ITER"):
        return 0
    return count + 1


def _without_method_shortcut(item: Instr) -> list[Instr]:
    """Load a method as a bound one, so that a call's hook sees the object that it belongs to."""
    arg: Any = item.arg
    if item.name == "LOAD_METHOD":
        load = Instr("LOAD_ATTR", arg, location=item.location)
    elif item.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and isinstance(arg, tuple) and arg[0]:
        load = Instr(item.name, cast(Any, (False, *arg[1:])), location=item.location)
    else:
        return [item]
    loads = [load, Instr("PUSH_NULL", location=item.location)]
    if not _HAS_NULL_ABOVE_CALLEE:
        loads.append(Instr("SWAP", 2, location=item.location))
    return loads
