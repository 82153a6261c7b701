"""The control flow of one function's bytecode: its statements, where their paths meet, and what is live.

A *point* is a place between two statements. The stack there holds only what the loops and `with` blocks
around it keep, so a frame that jumps back to a point, with its variables put back, runs the same code again.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from bytecode import Instr, Label, TryBegin, TryEnd

CodeKey = tuple[str, str, int]  # what a function's code has in common with its copies that have hooks

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_ADDS_TO_COMPREHENSION = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_DOES_NO_WORK = ("NOP", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD")
_RUN_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>")


def key_of(code: CodeType) -> CodeKey:
    return code.co_filename, code.co_qualname, code.co_firstlineno


@dataclasses.dataclass(frozen=True)
class Handler:
    """An entry of the exception table."""

    target: int
    depth: int
    push_lasti: bool


@dataclasses.dataclass(frozen=True)
class Point:
    flow: "Flow"
    index: int

    @property
    def site(self) -> Hashable:
        return self.flow.key, self.index

    @property
    def depth(self) -> int:
        return self.flow.depths[self.index]

    @property
    def is_loop(self) -> bool:
        """Whether a `for` takes its next item here."""
        return self.index in self.flow.loops


class Flow:
    """Instructions are known by their positions in `instructions`."""

    def __init__(self, code: CodeType, items: Sequence[Any]) -> None:
        self.key = key_of(code)
        self.instructions: list[Instr] = []
        self.positions: dict[Label, int] = {}
        self.handlers: list[Handler | None] = []
        self._read(items)
        self._always_live = _shared_variables(code)
        self.depths = self._depths(with_handlers=True)
        usual = self._depths(with_handlers=False)
        self.loops = {i: self._round_of(i) for i in usual if self.instructions[i].name == "FOR_ITER"}
        self.statements = {i for i in usual if usual[i] == self.blocks_around(i)[0] and i not in self.loops}
        depths = {usual[i] for i in self.statements}
        landings = (i for i in self.positions.values() if usual.get(i) in depths)
        ends = {i for i in landings if self.instructions[i].name != "END_FOR"}  # which FOR_ITER steps over
        self.points = self.statements | ends | self.loops.keys()

    def _read(self, items: Sequence[Any]) -> None:
        entries: list[TryBegin | None] = []
        entry = None
        for item in items:
            if isinstance(item, Label):
                self.positions[item] = len(self.instructions)
            elif isinstance(item, TryBegin | TryEnd):
                entry = item if isinstance(item, TryBegin) else None
            else:
                parts = _unfused(item)
                self.instructions += parts
                entries += [entry] * len(parts)
        for each in entries:
            target: Any = each and self.positions[each.target]  # type: ignore[index]
            self.handlers.append(each and Handler(target, each.stack_depth, each.push_lasti))  # type: ignore[arg-type]

    def _successors(self, i: int) -> Iterator[tuple[int, bool]]:
        """Yield what may run next if nothing is raised, with whether a jump leads there."""
        instruction = self.instructions[i]
        if not instruction.is_final():
            yield i + 1, False
        if instruction.has_jump():
            yield self.positions[instruction.arg], True  # type: ignore[index]

    def _depths(self, with_handlers: bool) -> dict[int, int]:
        """Return the height of the stack in front of each instruction."""
        first = 1 + next(i for i, each in enumerate(self.instructions) if each.name == "RESUME")
        depths: dict[int, int] = {}
        pending = [(first, 0)]
        while pending:
            i, depth = pending.pop()
            if i in depths:
                continue
            depths[i] = depth
            effect = self.instructions[i].stack_effect
            pending += [(after, depth + effect(jumps)) for after, jumps in self._successors(i)]
            if with_handlers and (handler := self.handlers[i]):
                pending.append((handler.target, handler.depth + 1 + handler.push_lasti))
        return depths

    def handlers_around(self, i: int) -> list[Handler | None]:
        """Return those that an exception may come to, from the innermost."""
        found = [self.handlers[i]]
        while found[-1] is not None and self.handlers[found[-1].target] not in found:
            found.append(self.handlers[found[-1].target])
        return found

    def _reached(self, start: int, end: int) -> Iterator[int]:
        """Yield what may run from `start` to before `end`, up to the first instructions outside its block."""
        outside = self.handlers_around(start)
        seen = {end}
        pending = [start + 1] if self.instructions[start].name == "FOR_ITER" else [start]
        while pending:
            if (i := pending.pop()) in seen:
                continue
            seen.add(i)
            yield i
            if self.depths[i] >= self.depths[start]:
                pending += [after for after, _ in self._successors(i)]
                if (handler := self.handlers[i]) and handler not in outside:
                    pending.append(handler.target)

    def _round_of(self, loop: int) -> set[int]:
        return {i for i in self._reached(loop, loop) if self.depths[i] >= self.depths[loop]} | {loop}

    def blocks_around(self, i: int) -> list[int]:
        """Return the depths of the loops around an instruction, as far as its handler, and of that."""
        handler = self.handlers[i]
        outermost = handler.depth if handler else 0
        loops = {self.depths[loop] for loop, body in self.loops.items() if i in body}
        return [*sorted((depth for depth in loops if depth > outermost), reverse=True), outermost]

    def stays_between(self, start: int, end: int, may_yield: bool = False) -> bool:
        """Whether each path from `start` that raises nothing comes to `end`, with the stack as it was."""
        depth = self.depths[start]
        if self.depths[end] != depth:
            return False
        for i in self._reached(start, end):
            name = self.instructions[i].name
            if name in _RETURNS or (name == "YIELD_VALUE" and not may_yield) or self.depths[i] < depth:
                return False
            if i in self.loops and self.depths[i] == depth:
                return False
            if end != start and any(after == start for after, _ in self._successors(i)):
                return False
        return True

    @functools.cache  # noqa: B019  (a flow lives as long as its code)
    def meeting_points(self, statement: int) -> list[int]:
        """Return the points at which all paths from a statement meet, from the nearest."""
        later = self.points.intersection(self._reached(statement, -1)) - {statement}
        ends = [end for end in later if self.stays_between(statement, end)]
        return sorted(ends, key=lambda end: len(list(self._reached(statement, end))))

    @functools.cache  # noqa: B019
    def lines_of(self, statement: int) -> set[Any]:
        if self.instructions[statement].name in _DOES_NO_WORK:
            return set()
        lines = set()
        seen: set[int] = set()
        pending = [statement]
        while pending:
            seen.add(i := pending.pop())
            lines.add(self.instructions[i].lineno)
            following = (after for after, _ in self._successors(i))
            pending += [after for after in following if after not in seen and after not in self.points]
        return lines

    def comprehension_at(self, i: int) -> int | None:
        """Return how deep in the stack the container lies that the comprehension around a point fills."""
        for body in (body for body in self.loops.values() if i in body):
            for each in body:
                instruction: Any = self.instructions[each]
                if instruction.name in _ADDS_TO_COMPREHENSION:
                    below = self.depths[each] + instruction.stack_effect() - instruction.arg
                    if below < min(self.depths[inner] for inner in body):
                        return self.depths[i] - below
        return None

    def live_at(self, i: int) -> frozenset[str]:
        """Return the variables that may be read before they are assigned again."""
        return self._live[i] | self._always_live

    @functools.cached_property
    def _live(self) -> list[frozenset[str]]:
        live: list[frozenset[str]] = [frozenset()] * len(self.instructions)
        has_grown = True
        while has_grown:
            has_grown = False
            for i in sorted(self.depths, reverse=True):
                instruction = self.instructions[i]
                names = frozenset().union(*(live[after] for after, _ in self._successors(i)))
                if instruction.name.startswith(("STORE_", "DELETE_")):
                    names -= _variables_of(instruction)
                else:
                    names |= _variables_of(instruction)
                if handler := self.handlers[i]:
                    names |= live[handler.target]
                has_grown |= names != live[i]
                live[i] = names
        return live


def _unfused(instruction: Any) -> list[Instr]:
    """One statement may end and the next begin inside this instruction."""
    if instruction.name != "STORE_FAST_LOAD_FAST":
        return [instruction]
    pairs = zip(("STORE_FAST", "LOAD_FAST"), instruction.arg, strict=True)
    return [Instr(name, variable, location=instruction.location) for name, variable in pairs]


def _variables_of(instruction: Instr) -> set[str]:
    if not any(word in instruction.name for word in ("_FAST", "_DEREF", "_CLOSURE")):
        return set()
    arguments: Any = instruction.arg if isinstance(instruction.arg, tuple) else [instruction.arg]
    return {getattr(each, "name", each) for each in arguments}


def _shared_variables(code: CodeType) -> frozenset[str]:
    """Return those that other code may read at any time. `super()` reads the first argument."""
    if {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}.intersection(code.co_names):
        return frozenset([*code.co_varnames, *code.co_cellvars, *code.co_freevars])
    names = [*code.co_freevars, *(code.co_varnames[:1] if "__class__" in code.co_freevars else ())]
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        if inner.co_name not in _RUN_AT_ONCE or any(isinstance(each, CodeType) for each in inner.co_consts):
            names += inner.co_freevars
    return frozenset(names)
