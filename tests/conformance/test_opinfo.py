"""A slice of the sweep that changes with the seed, and the sweep's own machinery."""

import functools
import random

import pytest
import torch

from tests.conformance.gradients import differentiated
from tests.conformance.samples import Sample, deterministic_samples, entries
from tests.conformance.spellings import spellings
from tests.conformance.sweep import TARGETS, Sweep, describe, known_gaps, worst
from tests.conformance.verdicts import GradientTrial, Trial
from tests.harness.gpu import needs_gpu
from tests.harness.sampling import SEED

GAPS = known_gaps()
NAMES = sorted(entries(torch.float32))
REFUSED = sorted(set().union(*GAPS.values()).intersection(NAMES))
_RANDOM = random.Random(SEED)
CHOSEN = sorted({*_RANDOM.sample(NAMES, 6), *_RANDOM.sample(REFUSED, min(2, len(REFUSED)))})


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def results():
    with Sweep() as sweep:
        yield functools.cache(sweep.run)


def _row(name, target):
    marks = [pytest.mark.xfail(reason=GAPS[target][name], raises=Refused)] if name in GAPS[target] else []
    return pytest.param(name, target, marks=marks + [needs_gpu] * (target == "gpu"))


@pytest.mark.parametrize(("name", "target"), [_row(name, target) for name in CHOSEN for target in TARGETS])
def test_entry_matches_eager(results, name, target):
    if (result := worst(results(name), target)) is None:
        pytest.skip("it is random, torch.export does not capture it, or it has no gradient")
    if result["outcome"] == "refused":
        raise Refused(describe(name, result))
    assert result["outcome"] == "passes", describe(name, result)


def test_a_fault_that_shows_only_at_another_size_is_wrong():
    _, sample = deterministic_samples("sin", torch.float32, seed=0)[0]
    trial, count = Trial(sample), sample.inputs[0].numel()
    sample.function = lambda x: x.sin() + 0.01 * (x.numel() - count)
    assert trial.verdict("xla").outcome == "wrong"


def test_a_gradient_that_is_wrong_or_fixes_a_size_does_not_pass():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def trial(function):
        return GradientTrial(differentiated(Sample("sin", function, (torch.randn(4, 4),), {})))

    assert (
        trial(lambda x: torch.unsafe_chunk(x, 2, 1)[0] if x.requires_grad else x).verdict("xla").outcome
        == "refused"
    )
    (changed := trial(torch.clone)).sample.function = Doubled.apply
    assert changed.verdict("xla").outcome == "wrong"


def test_an_entry_is_spelt_in_each_way_that_eager_accepts():
    sample = Sample("sub", torch.sub, (torch.ones(2), torch.ones(2)), {"alpha": 3})
    spelt = dict(spellings(entries(torch.float32)["sub"], sample))
    assert {"method", "in place", "subtract", "subtract in place", "empty out", "view as out"} <= spelt.keys()
    assert "operator" not in spelt  # it takes no alpha
    assert spelt["defaults"](*sample.inputs)[0].tolist() == [0, 0]
    assert spelt["view as out"](*sample.inputs)[0].tolist() == [[1, 1], [-2, -2]]


def test_random_entries_are_left_out():
    assert not deterministic_samples("randn_like", torch.float32, seed=0)
