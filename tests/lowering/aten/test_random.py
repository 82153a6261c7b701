"""Random ops cannot match eager draw for draw, so their distributions are compared with eager's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from tests.harness import Function

COUNT = 20_000
# Two samples of one distribution exceed this Kolmogorov-Smirnov distance once in a million tries.
DISTANCE = math.sqrt(math.log(2e6) / COUNT)
DRAWS = {
    "rand": torch.rand_like,
    "rand-float16": lambda x: torch.rand(x.shape, dtype=torch.float16),
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "random": lambda x: x.clone().random_(9),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, x * 3),
    "log-normal": lambda x: x.clone().log_normal_(),
    "exponential": lambda x: x.clone().exponential_(2),
    "geometric": lambda x: x.clone().geometric_(0.2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "multinomial": lambda x: torch.multinomial(x[:, None] * torch.tensor([1, 0, 5, 2]), 1),
    "multinomial-without-replacement": lambda x: torch.multinomial(x[:, None] * torch.arange(4), 2)[:, 1],
    "gamma": lambda x: torch._standard_gamma(x * 0.6),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * torch.tensor([0.5, 2, 4]))[:, 1],
    "poisson-rare": lambda x: torch.poisson(x * 3),
    "poisson-frequent": lambda x: torch.poisson(x * 14),
    "dropout": lambda x: F.dropout(x, 0.25),
    "alpha-dropout": lambda x: F.alpha_dropout(x, 0.25, True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "rrelu-slopes": lambda x: torch.ops.aten.rrelu_with_noise_functional(-x, x * 0, training=True)[1],
    "gumbel-softmax": lambda x: F.gumbel_softmax(x[:, None] * torch.arange(3))[:, 0],
}


def exported(function, **options):
    shapes = (({0: Dim("count", min=1, max=COUNT)},),)
    model = Function(function).eval()
    return hlo_export.export_to_stablehlo(model, (torch.ones(4),), dynamic_shapes=shapes, **options)


def distance(first, second):
    first, second = (x.flatten().float().sort().values for x in (first, second))
    points = torch.cat([first, second])
    below = [torch.searchsorted(x, points, right=True) / len(x) for x in (first, second)]
    return (below[0] - below[1]).abs().max()


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_distribution_matches_eager(draw):
    ones = torch.ones(COUNT)
    ours, eagers = exported(draw)(ones), draw(ones)
    assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype)
    assert distance(ours, eagers) < DISTANCE


def test_draws_are_uncorrelated_across_ops_calls_and_neighbours():
    program, ones = exported(lambda x: (torch.rand_like(x), torch.rand_like(x))), torch.ones(COUNT)
    draws = [*program(ones), *program(ones)]
    correlations = torch.corrcoef(torch.stack([*draws, draws[0].roll(1)])) - torch.eye(5)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)


def test_each_element_is_uniform_over_the_calls():
    program, calls = exported(lambda x: torch.cat([torch.rand(1), torch.rand_like(x)])), 400
    draws = torch.stack([program(torch.ones(8)) for _ in range(calls)])
    worst = max(distance(column, torch.linspace(0, 1, COUNT)) for column in draws.T)
    assert worst < math.sqrt(math.log(2e6) / (2 * calls))


def test_the_seed_decides_the_draws():
    program, ones = exported(torch.randn_like), torch.ones(8)
    first = program(ones)
    program.reset_state(seed=1)
    assert not torch.equal(program(ones), first)
    program.reset_state()
    assert torch.equal(program(ones), first)


def test_randperm_is_a_permutation():
    order = exported(lambda x: torch.randperm(x.shape[0]))(torch.ones(50))
    assert order.tolist() != sorted(order.tolist()) == list(range(50))


@pytest.mark.parametrize("target", ["padded", "tflite"])
def test_every_target_draws_the_same_numbers(target):
    def draw(x):
        return torch.rand(3, x.shape[0]), torch.randn_like(x), torch.randint(9, x.shape)

    program = exported(draw)
    other = hlo_export.to_tflite(program) if target == "tflite" else exported(draw, dynamism=target)
    for count in (5, 1):
        torch.testing.assert_close(other(torch.ones(count)), program(torch.ones(count)))


def test_a_generator_is_refused():
    generator = torch.Generator()
    with pytest.raises(hlo_export.LoweringError, match="Generator cannot be exported"):
        exported(lambda x: torch.rand(4, generator=generator))


def test_a_narrowed_file_draws_the_same_numbers():
    def draw(x):
        wide = torch.rand(x.shape, dtype=torch.float64).float()
        return (
            torch.randn_like(x),
            torch.randint(-5, 10**9, x.shape).int(),
            wide,
            torch.randperm(len(x)).int(),
        )

    program = exported(draw)
    narrowed = hlo_export.to_tflite(program, narrow_64bit=True)
    for count in (50, 1):
        torch.testing.assert_close(narrowed(torch.ones(count)), program(torch.ones(count)))
