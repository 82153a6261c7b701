"""A draw becomes a constant only if the call itself has seeded its generator."""

import datetime
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from hlo_export import CaptureError
from tests.harness import Case, check_every_size, f32

N = Dim("n", min=1, max=5)
HELD = random.Random(0), np.random.default_rng(0)


def layer_drop(x):
    for _ in range(3):
        if random.uniform(0, 1) < 0.1 and not torch.is_tensor(x):
            continue
        if np.random.rand() >= 0.0:
            x = x.tanh()
    return x


def timed(x):
    start = time.perf_counter()
    y = x * 2
    if time.perf_counter() - start > 60:
        return x
    print(f"it took {time.perf_counter() - start:.1f} s")
    return y


def forked(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return x @ torch.randn(2, 2) + torch.rand_like(x) + torch.empty(2).normal_()


def seeded_python(x):
    random.seed(3)
    np.random.seed(4)
    return x * random.random() + np.random.rand()


SAME_IN_EACH_CALL = {
    "layer-drop": layer_drop,
    "timed": timed,
    "unused-shuffle": lambda x: random.shuffle([0, 1]) or x,
    "no-noise": lambda x: x + random.gauss(1, 0) + 0 * np.random.randn() + np.random.binomial(1, 0.0),
    "dated-log": lambda x: print(datetime.datetime.now().strftime("%H:%M")) or x,
    "one-choice": lambda x: x * random.choice([3]),
    "torch": forked,
    "python": seeded_python,
    "new-generators": lambda x: x * random.Random(1).random() + np.random.default_rng(2).random(),
}
DIFFERENT_IN_EACH_CALL = {
    "python": lambda x: x + random.random(),
    "numpy": lambda x: x + torch.from_numpy(np.random.randn(2)).float(),
    "branch": lambda x: x.flip(0) if random.random() < 0.001 else x,
    "index": lambda x: x[random.randint(0, 1) - 1],
    "shuffle": lambda x: random.shuffle(order := [0, 1]) or x[:, order],
    "held": lambda x: x + HELD[0].random() + HELD[1].random(),
    "unseeded": lambda x: x + np.random.default_rng().random(),
    "date": lambda x: x + datetime.date.today().year,
    "clock": lambda x: x + time.time(),
}


@pytest.mark.parametrize("function", SAME_IN_EACH_CALL.values(), ids=list(SAME_IN_EACH_CALL))
def test_a_draw_that_is_seeded_or_unused_converts(function):
    case = Case(function, f32(N, 2))
    check_every_size(case, "tflite")
    assert not case.export().state


@pytest.mark.parametrize("function", DIFFERENT_IN_EACH_CALL.values(), ids=list(DIFFERENT_IN_EACH_CALL))
def test_a_draw_that_reaches_the_result_is_refused(function):
    before = random.getstate(), HELD[0].getstate(), HELD[1].bit_generator.state
    with pytest.raises(CaptureError, match=r"(?s)same in every call.*test_randomness\.py"):
        Case(function, f32(N, 2)).export()
    assert (random.getstate(), HELD[0].getstate(), HELD[1].bit_generator.state) == before


def test_a_seeded_op_on_an_input_is_refused():
    def dropped(x):
        torch.manual_seed(0)
        return F.dropout(x, 0.5)

    with pytest.raises(CaptureError, match=r"(?s)seeds a random op.*F\.dropout"):
        Case(dropped, f32(N, 2)).export()
