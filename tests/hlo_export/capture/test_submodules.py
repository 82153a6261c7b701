"""Paths are joined where a submodule returns, unless its caller could tell them apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import SizeLimitWarning
from tests.harness import TARGETS, Case, Function, check, check_every_size, f32

N = Dim("n", min=1, max=12)


def halved(x):
    if len(x) % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return x[::2] + x[1::2]


def test_the_paths_of_ten_layers_add_up():
    model = nn.Sequential(*(Function(halved) for _ in range(10)))
    check(Case(model, f32(Dim("n", min=1, max=3000), 2)), places=[{"n": n} for n in (1, 683, 1024, 3000)])


class Net(nn.Module):
    """The test that `call` is about, behind enough others that paths are joined."""

    def __init__(self, layer, call):
        super().__init__()
        tests = [lambda x, k=k: x.tanh() if len(x) // k % 2 else x * 2 for k in (1, 2, 4, 8)]
        self.before, self.layer, self.call = nn.Sequential(*map(Function, tests)), layer, call

    def forward(self, x):
        return self.call(self.layer, self.before(x))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.log = 0, []

    def forward(self, x, logs):
        self.kept = 2 if len(x) > 5 else len(x)
        if logs and len(x) > 3:
            self.log.append(3)
        return x[: self.kept]


def written_afterwards(layer, x):
    layer(x).add_(1)
    return x


def reshaped_and_written(layer, x):
    y = layer(x)
    y.reshape(-1).add_(1)
    return y


def logged(layer, x):
    y = layer(x, True) * sum(layer.log)
    layer.log.clear()
    return y


def hooked_globally(layer, x):
    results = []
    with nn.modules.module.register_module_forward_hook(lambda layer, given, result: results.append(result)):
        return layer(x) + sum(results)


def drawn_afterwards(layer, x):
    with torch.random.fork_rng(devices=[]):
        return layer(x) + torch.rand(2)


MODELS = {
    "seeds": Net(Function(lambda x: torch.manual_seed(1 if len(x) > 5 else 2) and x), drawn_afterwards),
    "global-hook": Net(Function(lambda x: x.cos() if len(x) > 5 else x * 3), hooked_globally),
    "made-in-the-call": Net(None, lambda f, x: Function(lambda x: x[0] if len(x) > 5 else x)(x) + x),
    "ints": Net(Function(lambda x: (x[:3], 3) if len(x) > 3 else (x, len(x))), lambda f, x: torch.mul(*f(x))),
    "other-ranks": Net(Function(lambda x: x[0] if len(x) > 5 else x), lambda f, x: f(x) + x),
    "none": Net(Function(lambda x: x if len(x) > 5 else None), lambda f, x: x + (f(x) is None)),
    "maybe-its-input": Net(Function(lambda x: x if len(x) > 5 else x * 3), written_afterwards),
    "writes-its-input": Net(Function(lambda x: x.neg_() if len(x) > 5 else x * 3), lambda f, x: f(x) + x),
    "layouts": Net(Function(lambda x: (x * 3).t() if len(x) > 5 else x * 3), reshaped_and_written),
    "attribute": Net(Remembers(), lambda f, x: f(x, False) * f.kept),
    "list": Net(Remembers(), logged),
    "counts": Net(
        Function(lambda x: kept if len(kept := x[x > 0.5]) else x.flatten()), lambda f, x: f(x).sum()
    ),
    "broadcasts": Net(Function(lambda x: x[:1] if len(x) > 5 else x.cos()), lambda f, x: f(x) + x),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("number", "name"), list(enumerate(MODELS)))
def test_the_caller_sees_what_it_would_in_eager(number, name):
    check_every_size(Case(MODELS[name], f32(N, 2)), TARGETS[1 + number % 3])


def test_a_path_that_fails_is_a_limit():
    def refuses_seven(x):
        if len(x) == 7:
            raise ValueError("not seven")
        return x

    with pytest.warns(SizeLimitWarning, match=r"(?s)needs n != 7.*not seven"):
        check(Case(Net(Function(refuses_seven), lambda f, x: f(x)), f32(N, 2)))


def test_a_counter_on_one_path_is_carried():
    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += len(x) == 11
            return x * self.calls

    places = [{"n": n} for n in (3, 11, 4, 11, 12)]
    check(Case(Net(Counts(), lambda f, x: f(x)), f32(N, 2)), "tflite", places)
