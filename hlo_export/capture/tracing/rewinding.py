"""Rewriting bytecode, so that a trace can send a running frame back to an earlier statement.

Each point of `flow.py` gets a hook, and so does an exception on its way out of a block. Where one of them
returns True, the frame jumps to the point that the hooks then name. Only the functions that need this get it.
"""

import ctypes
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from bytecode import BinaryOp, Instr, Label, TryBegin, TryEnd

from hlo_export.capture.tracing.flow import Flow, Handler, Point

_JUMP_IF_FALSE = "POP_JUMP_IF_FALSE" if sys.version_info >= (3, 12) else "POP_JUMP_FORWARD_IF_FALSE"

Block = tuple[Handler | None, int]  # the handler around it, and its depth


@dataclasses.dataclass(frozen=True, eq=False)
class _Question:
    """A constant of the new code. `operands @ question` asks it, about the frame that runs that."""

    answer: Callable[..., bool]

    def __rmatmul__(self, operands: tuple[Any, ...]) -> bool:
        return self.answer(sys._getframe(1), *operands)


def with_points(code: CodeType, items: Sequence[Any], hooks: Mapping[str, Any]) -> list[Any]:
    """Return the instructions `items` of `code`, with the hooks "point", "escape" and "target"."""
    return _Rewriter(Flow(code, items), hooks).items()


def assign_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in values.items():
        variables[name] = value
    if sys.version_info < (3, 13):  # where `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class _Rewriter:
    def __init__(self, flow: Flow, hooks: Mapping[str, Any]) -> None:
        self._flow = flow
        self._hooks = hooks
        self._labels = {i: Label() for i in (*flow.positions.values(), *flow.points)}
        self._resumes = {
            i: Label() for i in sorted(flow.statements | flow.loops.keys())
        }  # behind their hooks
        self._dispatchers = {flow.depths[i]: Label() for i in flow.points}
        self._escapes: dict[Block, Label] = {}

    def items(self) -> list[Any]:
        """The new code goes after the old, so that the direction of each jump is known."""
        flow = self._flow
        runs = [(self._catcher(i), list(self._at(i))) for i in range(len(flow.instructions))]
        runs += [self._escape(block) for block in sorted(self._escapes, key=lambda block: block[1])]
        runs += [(None, list(self._dispatcher(depth))) for depth in self._dispatchers]
        items: list[Any] = []
        for catcher, group in itertools.groupby(runs, key=lambda run: run[0]):
            covered = [item for _, run in group for item in run]
            if catcher is not None:
                covered = [begin := TryBegin(*catcher), *covered, TryEnd(begin)]
            items += covered
        return items

    def _catcher(self, i: int) -> tuple[Label, bool, int] | None:
        """Return where an exception of this instruction goes first."""
        flow = self._flow
        if i not in flow.depths:
            return self._own_catcher(flow.handlers[i])
        return self._block_catcher(flow.handlers[i], flow.blocks_around(i)[0])

    def _block_catcher(self, handler: Handler | None, depth: int) -> tuple[Label, bool, int]:
        return self._escapes.setdefault((handler, depth), Label()), False, depth

    def _own_catcher(self, handler: Handler | None) -> tuple[Label, bool, int] | None:
        return (self._labels[handler.target], handler.push_lasti, handler.depth) if handler else None

    def _at(self, i: int) -> Iterator[Any]:
        flow = self._flow
        instruction: Any = flow.instructions[i]
        if i in self._labels:
            yield self._labels[i]
        if i in flow.points:
            point = Point(flow, i)
            copies = [flow.comprehension_at(i), 1 if point.is_loop else None]
            onward = self._resumes.get(i) or Label()
            yield from _located(
                instruction.location,
                *(("COPY", depth + n) if depth else ("LOAD_CONST", None) for n, depth in enumerate(copies)),
                *_asking(functools.partial(self._hooks["point"], point), len(copies), onward),
                ("JUMP_FORWARD", self._dispatchers[point.depth]),
            )
            yield onward
        if instruction.has_jump():
            target = self._labels[flow.positions[instruction.arg]]
            instruction = Instr(instruction.name, target, location=instruction.location)
        yield instruction

    def _escape(self, block: Block) -> tuple[Any, list[Any]]:
        """An exception that no statement of this block takes goes on to the block around it."""
        handler, depth = block
        code: list[Any] = []
        if depth in self._dispatchers:
            onward = Label()
            question = _asking(functools.partial(self._hooks["escape"], handler, depth), 1, onward)
            jump = ("JUMP_FORWARD", self._dispatchers[depth])
            code = [*_located(None, ("COPY", 1), *question, ("POP_TOP",), jump), onward]
        outer = [each for other, each in self._escapes if other == handler and each < depth]
        catcher = self._block_catcher(handler, max(outer)) if outer else self._own_catcher(handler)
        return catcher, [self._escapes[block], *code, *_located(None, ("RERAISE", 0))]

    def _dispatcher(self, depth: int) -> Iterator[Any]:
        yield self._dispatchers[depth]
        targets = [(i, True, label) for i, label in self._resumes.items()]
        targets += [(i, False, self._labels[i]) for i in sorted(self._flow.points)]
        for i, is_behind_hook, label in targets:
            if self._flow.depths[i] == depth:
                onward = Label()
                answer = functools.partial(self._hooks["target"], Point(self._flow, i), is_behind_hook)
                question = _asking(answer, 0, onward)
                yield from _located(self._flow.instructions[i].location, *question, ("JUMP_BACKWARD", label))
                yield onward
        yield from _located(None, ("LOAD_CONST", AssertionError), ("RAISE_VARARGS", 1))


def _asking(answer: Callable[..., bool], count: int, if_false: Label) -> list[tuple[Any, ...]]:
    return [
        ("BUILD_TUPLE", count),
        ("LOAD_CONST", _Question(answer)),
        ("BINARY_OP", BinaryOp.MATRIX_MULTIPLY),
        (_JUMP_IF_FALSE, if_false),
    ]


def _located(location: Any, *instructions: tuple[Any, ...]) -> list[Instr]:
    return [Instr(name, *arg, location=location) for name, *arg in instructions]
