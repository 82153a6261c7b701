"""Code with hooks that change nothing does what it did, on whichever Python runs the tests."""

import argparse
import collections
import contextlib
import difflib
import fractions
import functools
import inspect
import sys
import types

import pytest

from hlo_export.capture.tracing.flow import key_of
from hlo_export.capture.tracing.instrumentation import instrumented, is_instrumented
from hlo_export.capture.tracing.observations import MODEL_HOOKS


class Base:
    def method(self, *args, **kwargs):
        return args, kwargs


class Busy(Base):
    def method(self, x):
        @functools.wraps(len)
        @functools.cache
        def inner():
            return {**{x: 1}, x + 1: 2}, {*[x], x}, {x, 2} - {3}, {i: -i for i in [x]}, [i for i in "x" if i]

        try:
            found = {}[x]
        except KeyError:
            found = None
        with contextlib.suppress(ZeroDivisionError):
            found = 1 / 0
        try:
            raise KeyError(f"{x:>3}", dict(**{"x": x}))
        except:  # noqa: E722
            pass
        match {"x": x}:
            case {"x": x}:
                pass
        table = {}
        table[x] = found is None or x is found
        items = [x, x]
        items[:x] = [x]
        del items[0]
        (x,) = items
        assert x in table and x == 1 and x < 2, "a message"
        if found is not None:
            return None
        return super().method(inner(), *table, kind=x.__class__), any(i for i in [x]), "%d" % x, "ab"[x:]  # noqa: UP031


def test_each_kind_of_hook_runs_and_changes_nothing():
    seen = collections.Counter()
    hooks = {kind: lambda *operands, kind=kind: seen.update([kind]) or operands for kind in MODEL_HOOKS}
    original = Busy.method
    copy = types.FunctionType(instrumented(original.__code__, hooks), globals(), closure=original.__closure__)
    assert all(copy(Busy(), 1) == Busy().method(1) for _ in range(100))  # Python specialises hot code
    assert seen.keys() == MODEL_HOOKS.keys() - (
        {"slice", "store_slice"} if sys.version_info < (3, 12) else set()
    )
    assert is_instrumented(copy.__code__) and not is_instrumented(original.__code__)


def keys_in(code):
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return {key_of(code)}.union(*map(keys_in, inner))


def with_points(code):
    idle = dict.fromkeys(("point", "escape", "target"), lambda *operands: False)
    return instrumented(code, MODEL_HOOKS | idle, keys_in(code))


def test_points_that_send_no_frame_back_change_nothing():
    source = inspect.getsource(difflib)
    copy = {"__name__": "copy"}
    exec(source, copy)
    classes = (vars(each).values() for each in copy.values() if isinstance(each, type))
    for function in (*copy.values(), *(each for members in classes for each in members)):
        if isinstance(function, types.FunctionType) and function.__globals__ is copy:
            function.__code__ = with_points(function.__code__)
    texts = source.splitlines()[:30], source.replace("e ", "a ").splitlines()[3:33]
    assert list(copy["ndiff"](*texts)) == list(difflib.ndiff(*texts))
    original = Busy.method
    method = types.FunctionType(with_points(original.__code__), globals(), closure=original.__closure__)
    assert all(method(Busy(), 1) == Busy().method(1) for _ in range(100))


def lines_of(code):
    return {line for _, _, line in code.co_lines()}


@pytest.mark.parametrize("module", [argparse, difflib, fractions], ids=lambda module: module.__name__)
def test_the_table_of_lines_covers_just_the_code(module):
    """CPython writes past a buffer if it covers more, as it did for a statement that ends past column 127."""
    source = f"def wide(x):\n    y = x\n    return y.{'a' * 150}(x)\n"
    for code in compile(
        source + inspect.getsource(module).replace("from __future__", "#"), "wide.py", "exec"
    ).co_consts:
        if isinstance(code, types.CodeType):
            new = instrumented(code, MODEL_HOOKS)
            assert list(new.co_lines())[-1][1] == len(new.co_code) and lines_of(new) == lines_of(code)
