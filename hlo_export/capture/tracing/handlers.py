"""Whether the model would catch the error of an op that fails at some sizes or values.

If it would, the failure is a branch. Otherwise it is a constraint, which needs no second trace. The way to
find out is to raise an error there once, and see whether it comes out of the model.
"""

import dis
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import sympy
import torch

from hlo_export.capture.internals import RUN_BACKWARD
from hlo_export.capture.tracing.frames import is_model_file, model_stack
from hlo_export.errors import Unsupported
from lowering.aten.internals import outside_modes
from lowering.aten.refs import leaves_of, map_leaves
from lowering.ir import RuntimeScalar, Tensor
from shape_inference import evaluate

Sites = frozenset[Hashable]  # the `try` and `with` blocks that are open, each as its code and its handler


class InvalidArguments(Unsupported):
    """An op's arguments do not fit together, at any size that takes this path."""

    may_be_caught = False  # if so, the model must be given the error that eager raises


class Probe(
    InvalidArguments,
    torch.linalg.LinAlgError,  # type: ignore[misc, name-defined]
    NotImplementedError,
    IndexError,
    ValueError,
    ZeroDivisionError,
    OverflowError,
    AssertionError,
):
    """An error of every class that an op may raise."""

    def __init__(self, sites: Sites) -> None:
        super().__init__("a probe")
        self.sites = sites
        self.was_read = False  # a handler that looks at its class or message may catch the true one

    @property
    def args(self) -> tuple[str]:  # type: ignore[override]
        return (str(self),)

    def __str__(self) -> str:
        self.was_read |= sys._getframe(1).f_code.co_name != RUN_BACKWARD  # autograd reads every error
        return self.reason


class Handlers:
    def __init__(self) -> None:
        self._passing: set[Hashable] = set()
        self._catching: set[Sites] = set()
        self._tables: dict[int, tuple[types.CodeType, list[Any]]] = {}

    def open_sites(self) -> Sites:
        sites: set[Hashable] = set()
        for frame in model_stack():
            if frame.f_code.co_exceptiontable and is_model_file(frame.f_code.co_filename):
                entries = self._entries(frame.f_code)
                targets = (each.target for each in entries if each.start <= frame.f_lasti < each.end)
                sites.update((id(frame.f_code), target) for target in targets)
        return frozenset(sites)

    def _entries(self, code: types.CodeType) -> list[Any]:
        """Python also uses the table to clean up after generators and comprehensions, which catch nothing."""
        if id(code) not in self._tables:
            has_handler = dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]
            entries = dis.Bytecode(code).exception_entries if has_handler else []  # type: ignore[attr-defined]
            self._tables[id(code)] = code, entries
        return self._tables[id(code)][1]

    @property
    def any_catch(self) -> bool:
        return bool(self._catching)

    def catch(self, sites: Sites) -> bool | None:
        """Return whether these catch an op's error, or None if that has to be probed."""
        if sites <= self._passing:
            return False
        return True if sites in self._catching else None

    def may_catch(self, error: Exception) -> bool:
        """Whether an open block might catch `error`, which the model itself has raised."""
        sites = self.open_sites()
        return bool(sites) and not (isinstance(error, Probe.__bases__) and sites <= self._passing)

    def note(self, probe: Probe, came_out: bool) -> None:
        if came_out and not probe.was_read:
            self._passing |= probe.sites
        else:
            self._catching.add(probe.sites)


def eager_error(function: Callable[..., Any], arguments: Any, point: Mapping[str, int]) -> Exception | None:
    """Return what PyTorch raises for `(args, kwargs)` at these sizes, on zeros or on indices out of range."""
    shapes = [x.shape for x in leaves_of(arguments) if isinstance(x, Tensor)]
    beyond = 1 + max((evaluate(size, point) for shape in shapes for size in shape), default=0)
    for filling in (0, beyond, -beyond):
        with outside_modes():
            args, kwargs = map_leaves(lambda x, filling=filling: _filled(x, point, filling), arguments)
            try:
                function(*args, **kwargs)
            except Exception as error:
                return error
    return None


def _filled(value: Any, point: Mapping[str, int], filling: int) -> Any:
    if isinstance(value, Tensor):
        shape = [max(evaluate(size, point), 0) for size in value.shape]
        return torch.full(shape, filling).to(value.dtype)
    if isinstance(value, slice):
        return slice(*(_filled(each, point, filling) for each in (value.start, value.stop, value.step)))
    if isinstance(value, RuntimeScalar):
        return value.kind(filling)
    return evaluate(value, point) if isinstance(value, sympy.Expr) else value
