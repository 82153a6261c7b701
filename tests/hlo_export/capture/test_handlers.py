"""An op that fails at some sizes or values is a branch if the model catches its error."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, InputError, SizeLimitWarning, export_to_stablehlo
from tests.harness import Case, Function, check, check_every_size, f32

N = Dim("n", min=1, max=7)


def caught(attempt, kind=RuntimeError):
    def function(x):
        try:
            return attempt(x).sum()
        except kind:
            return x.sum() - 100

    return function


def suppressed(x):
    with contextlib.suppress(IndexError):
        x = x + x[4]
    return x


def by_message(x):
    try:
        return x.topk(4, dim=0).values.sum()
    except RuntimeError as error:
        if "out of range" not in str(error):
            raise
        return x.sum()


def by_class(x):
    try:
        return x[3].sum() + x.view(-1, 4).sum()
    except IndexError:
        return x.sum() + 1
    except RuntimeError:
        return x.sum() + 2


def by_a_later_clause(x):
    try:
        return x.view(-1, 6).sum()
    except ValueError:
        raise
    except RuntimeError:
        return x.sum() + 1


def by_a_test(is_expected):
    def function(x):
        try:
            return x[4].sum()
        except Exception as error:
            if not is_expected(error):
                raise
            return x.sum()

    return function


def bare(x):
    try:
        scale = math.sqrt(len(x)) + len([0] * len(x))
    except:  # noqa: E722
        scale = 1.0
    return x / scale


def raises_at_five(x):
    if len(x) == 5:
        raise KeyError("five")
    return x


def many_paths():
    return [Function(lambda x, k=k: x.tanh() if len(x) // k % 2 else x * 2) for k in (1, 2, 4)]


CASES = {
    "reflect": caught(lambda x: F.pad(x.t(), (3, 3), mode="reflect")),
    "view": caught(lambda x: x.view(-1, 6)),
    "pool": caught(lambda x: F.max_pool1d(x.t(), 4)),
    "convolution": caught(lambda x: F.conv1d(x.t(), torch.ones(1, 2, 5))),
    "matmul": caught(lambda x: x.t() @ torch.ones(4, 1)),
    "broadcast": caught(lambda x: x + torch.ones(4, 2)),
    "cat": caught(lambda x: torch.cat([x, torch.ones(4, 1)], 1)),
    "index": caught(lambda x: x[4], IndexError),
    "item": caught(lambda x: x * x[:, 0].item()),
    "division": caught(lambda x: x * (6 // (len(x) - 2)), ZeroDivisionError),
    "unpacking": caught(lambda x: (lambda a, b: a + b)(*x), TypeError),
    "empty-maximum": caught(lambda x: x[x > 1].max()),
    "lookup": caught(lambda x: x[(x[0] > 0).long() * 3], IndexError),
    "cholesky": caught(lambda x: torch.linalg.cholesky(x[:1, :1])),
    "suppress": suppressed,
    "message": by_message,
    "class": by_class,
    "later-clause": by_a_later_clause,
    "type": by_a_test(lambda error: type(error) is IndexError),
    "isinstance": by_a_test(lambda error: not isinstance(error, ValueError)),
    "arguments": by_a_test(lambda error: "out of bounds" in error.args[0]),
    "bare": bare,
    "joined": caught(nn.Sequential(*many_paths(), Function(lambda x: x.view(-1, 6)))),
    "joined-raise": caught(nn.Sequential(*many_paths(), Function(raises_at_five)), KeyError),
}


@pytest.mark.parametrize("example", [3, 6])
@pytest.mark.parametrize("function", CASES.values(), ids=list(CASES))
def test_the_handler_runs_just_where_it_does_in_eager(function, example):
    case = Case(function, f32(N, 2))
    case.dims_at = lambda place: {"n": example}
    check_every_size(case, "tflite")


def test_an_op_that_fails_at_the_example_takes_no_path_for_each_longer_size():
    case = Case(caught(lambda x: x.topk(5, dim=0).values), f32(Dim("n", min=1, max=3000), 2))
    check(case, "tflite", places=[{"n": n} for n in (4, 5, 3000)])


def test_a_hook_that_is_always_called_runs_after_an_error():
    layer, results = Function(lambda x: x.view(-1, 6)), []
    layer.register_forward_hook(lambda layer, given, result: results.append(result), always_call=True)

    def function(x):
        results.clear()
        return caught(layer)(x) * len(results)

    check_every_size(Case(function, f32(N, 2)), "tflite")


def test_a_handler_for_another_error_leaves_a_limit():
    with pytest.warns(SizeLimitWarning, match="needs 2 <= n"):
        program = check(Case(caught(lambda x: x[1], KeyError), f32(N, 2)), places=["max"])
    assert not [op for op in program.polymorphic.main.walk() if op.name == "if"]


def test_an_index_that_no_handler_catches_is_still_an_input_error():
    def function(x, ids):
        with torch.no_grad():
            return x[ids]

    program = export_to_stablehlo(Function(function), (torch.ones(3), torch.tensor([1])))
    with pytest.raises(InputError):
        program(torch.ones(3), torch.tensor([3]))


def swallowed_by_finally(x):
    try:
        x = x + torch.from_numpy(x.numpy())
    finally:
        return x  # noqa: B012


def retried_for_ever(x):
    while True:
        try:
            return x + torch.from_numpy(x.numpy())
        except BaseException:
            continue


def swallowed_by_suppress(x):
    with contextlib.suppress(BaseException):
        x = x + torch.from_numpy(x.numpy())
    return x


@pytest.mark.parametrize("function", [swallowed_by_finally, retried_for_ever, swallowed_by_suppress])
def test_a_refusal_gets_through_any_handler(function):
    with pytest.raises(CaptureError, match="NumPy"):
        Case(function, f32(N)).export()
