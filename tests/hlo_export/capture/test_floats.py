"""Floats that Python computes from items and sizes give what its float64 gives."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.export import Dim

import hlo_export
from hlo_export import export_to_stablehlo, to_tflite
from lowering.aten.numbers import hypot
from lowering.aten.numbers.operations import apply_to_arrays
from lowering.library.softfloat import PYTHON_FLOAT
from tests.harness import TARGETS, Case, check, check_every_size, f32, runnable

N = Dim("n", min=1, max=12)
DECIMALS = [0.7, 0.1, 0.3, 0.5, 0.9, 1.0, 2.5, -0.7, -0.3, 0.0, 8.0, 1000.0, 0.285, 1e-3, 3e-30, 3e30]
PAIRS = [*itertools.pairwise(DECIMALS), (0.1, 0.1), (0.1, 1.0), (3e38, 3e38), (0.3, 0.9)]


def of_items(formula):
    """A model that returns `formula` of its input's two elements."""
    return lambda x: torch.zeros(()) + formula(x[0].item(), x[1].item())


def pair(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def is_emulated(program):
    return any(op.kind == PYTHON_FLOAT for op in program.polymorphic.main.walk())


def assert_as_in_python(run, model, pairs, dtype=torch.float32):
    for values in pairs:
        x = pair(values, dtype)
        torch.testing.assert_close(run(x), model(x), rtol=3e-6, atol=1e-37, equal_nan=True, msg=str(values))


def small(x):
    return x if abs(x) < 1e4 else 0.5


OF_ITEMS = {
    "int": lambda a, b: int(small(a) * 10),
    "round": lambda a, b: round(small(a) * 100 + 0.5 * small(b)),
    "floor": lambda a, b: math.floor(small(a) / 0.1),
    "ceil": lambda a, b: math.ceil(small(a) * 10 - small(b)),
    "above-a-constant": lambda a, b: 1 if a * 10 >= 7 else 2,
    "equal-to-a-constant": lambda a, b: (a == 0.1) + 2 * (a != 0.3) + 4 * (a * 2 == 1),
    "equal": lambda a, b: 1 if a * 10 == b else 2,
    "less": lambda a, b: 1 if a * 3 < b + 1e-9 else 2,
    "decimals": lambda a, b: (round(a, 2) == 0.7) + round(small(b), 1) * 10,
    "is-integer": lambda a, b: 1 if (a * 10).is_integer() else 2,
    "numpy-float32": lambda a, b: int(small(a) * np.float32(10)),
    "floordiv": lambda a, b: a // 0.1,
    "mod": lambda a, b: a % 0.1,
    "absorbed": lambda a, b: (a + 1e8) - 1e8,
    "cancelled": lambda a, b: (a - 0.7) * 1e8,
    "overflows-on-the-way": lambda a, b: (a + b) / 2 + math.sqrt(a * a + b * b) / 4,
    "hypot": lambda a, b: math.hypot(a, b) / 4,
    "angle": lambda a, b: math.sin(a * 1e4),
    "logarithm": lambda a, b: math.floor(math.log10(a)) if a > 0 else 0,
    "decay": lambda a, b: 1 - math.exp(-abs(a) * 1e-6),
    "power": lambda a, b: 1 - 0.999999 ** small(a),
    "to-an-integer-tensor": lambda a, b: torch.tensor(small(a) * 10, dtype=torch.int64),
}


@pytest.mark.parametrize("formula", OF_ITEMS.values(), ids=list(OF_ITEMS))
def test_a_formula_of_items_has_pythons_value(formula):
    model = of_items(formula)
    assert_as_in_python(runnable(Case(model, pair([0.5, 0.25])), "tflite"), model, PAIRS)


@pytest.mark.parametrize("target", TARGETS)
def test_every_form_rounds_as_python_does(target):
    def model(x):
        first = x[0].item()
        return x * (first % 0.1) + int(first * 10) + math.sin(len(x) * 1e4) + (1 - first**2.5)

    check(Case(model, f32(N, make=lambda shape: torch.full(shape, 0.7))), target)


@pytest.mark.parametrize("options", [{}, {"narrow_64bit": True}], ids=["wide", "narrowed"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_items_of_any_float_type(dtype, options):
    model = of_items(lambda a, b: int(a * 10) + (0.5 if a > 0.3 else 0) + (b - 0.1) * 1e3)
    file = to_tflite(Case(model, pair([0.5, 0.25], dtype)).export(), **options)
    pairs = PAIRS[:8]
    if options and dtype == torch.float64:  # the file takes float32
        pairs = torch.tensor(pairs).tolist()
    assert_as_in_python(file, model, pairs, dtype)


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_infinities_and_nan(target):
    model = of_items(lambda a, b: (a * 0.1 - b) + (a * 0.1 < b) + 2 * (a * 0.1 != 3) + 4 * (b * 3 <= 1))
    special = [math.inf, -math.inf, math.nan, 1.0]
    pairs = [(a, b) for a in special for b in special]
    assert_as_in_python(runnable(Case(model, pair([0.5, 0.25])), target), model, pairs)


@pytest.mark.parametrize("factor", [1, 0.1], ids=["plain", "emulated"])
def test_an_int_of_nan_or_infinity_fails_the_call(factor):
    model = of_items(lambda a, b: int(a if factor == 1 else a * factor))
    run = runnable(Case(model, pair([0.5, 0.25])), "tflite")
    for value in (math.nan, math.inf, -1e30):
        with pytest.raises(hlo_export.InputError, match="NaN, infinite or beyond 64 bits"):
            run(pair([value, 0]))


FAILING = {
    "divide": (lambda a: 1 / (a * 0.1 - 0.05), 0.5, ZeroDivisionError),
    "mod": (lambda a: 1 % a, 0.0, ZeroDivisionError),
    "sqrt": (math.sqrt, -1.0, ValueError),
    "log": (lambda a: math.log(a - 1), 1.0, ValueError),
    "sin": (math.sin, math.inf, ValueError),
    "int-of-nan": (lambda a: int(a * 0.1), math.nan, ValueError),
    "exp": (math.exp, 710.0, OverflowError),
    "negative-power": (lambda a: a**-2, 0.0, ZeroDivisionError),
    "large-power": (lambda a: 10**a, 400.0, OverflowError),
}


@pytest.mark.parametrize(("function", "bad", "error"), FAILING.values(), ids=list(FAILING))
def test_pythons_errors_fail_the_call_or_reach_a_handler(function, bad, error):
    def handled(a, b):
        try:
            return function(a)
        except error:
            return -7.0

    model = of_items(lambda a, b: function(a))
    run = runnable(Case(model, pair([2, 0])), "tflite")
    assert_as_in_python(run, model, [(3, 0)])
    with pytest.raises(hlo_export.InputError):
        run(pair([bad, 0]))
    model = of_items(handled)
    assert_as_in_python(runnable(Case(model, pair([2, 0])), "tflite"), model, [(3, 0), (bad, 0)])


@pytest.mark.parametrize(
    "function", [lambda a: int(a * 1e30), lambda a: (-a) ** 0.5], ids=["long", "complex"]
)
def test_a_handler_does_not_hide_a_number_that_the_graph_cannot_hold(function):
    def handled(a, b):
        try:
            return function(a)
        except Exception:
            return -7.0

    run = runnable(Case(of_items(handled), pair([0, 0])), "tflite")
    with pytest.raises(hlo_export.InputError):
        run(pair([2, 0]))


def test_a_float64_tensor_gets_every_bit():
    def model(x):
        return x * 0 + (round(x[0].item(), 2) + x[1].item() * 0.1)

    run = runnable(Case(model, pair([0.5, 0.25], torch.float64)), "polymorphic")
    for values in ([1.115, 0.0], [2.675, 0.3], [1e300, -1e290], [0.0, 1e-200]):
        assert torch.equal(run(pair(values, torch.float64)), model(pair(values, torch.float64)))


def test_a_handler_for_an_error_at_some_sizes():
    def model(x):
        try:
            return x * math.log(len(x) - 2.0)
        except ValueError:
            return x

    check_every_size(Case(model, f32(N)), "tflite")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numpy_raises_no_errors():
    model = of_items(lambda a, b: np.log(a) + 1 / np.sqrt(b))
    assert_as_in_python(runnable(Case(model, pair([2, 1])), "tflite"), model, [(0, 1), (1, 0), (-1, 1)])


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_long_integers_become_pythons_floats(target):
    def model(x):
        n = x[0].item()
        return (
            x * 0 + (int(float(n)) - n) + 10 * int(n * 0.7) % 1000 + int(n / 3) + (7 if float(n) == n else 0)
        )

    run = runnable(Case(model, torch.tensor([5])), target)
    for n in (90, -90, 2**24 + 1, 2**53 + 1, -(2**55) - 3):
        assert run(torch.tensor([n])) == model(torch.tensor([n]))


def test_a_float_of_a_size_and_an_int_without_bounds():
    def model(x):
        return x * (0.7 % (x.argmax().item() + 1) - len(x) ** 0.5 * math.sin(x.argmin().item()))

    check(Case(model, f32(N)), "tflite")


OF_SIZES = {
    "bias-correction": lambda n: 1 / (1 - 0.999999**n),
    "angle": lambda n: math.sin(n * 1e4),
    "absorbed": lambda n: (n + 1e17) - 1e17 + int(n * 1e16 + 1 - n * 1e16),
    "long": lambda n: int(math.exp(3 * n)) % 1000,
    "residue": lambda n: (n * 0.1 * 3 - n * 0.3) * 1e6 * 1e10,
    "mod": lambda n: n * 0.7 % 0.1 + n // 0.1,
}


@pytest.mark.parametrize("formula", OF_SIZES.values(), ids=list(OF_SIZES))
def test_a_formula_of_a_size_has_pythons_value(formula):
    check_every_size(Case(lambda x: x * 0 + formula(len(x)), f32(N)), "tflite")


def test_a_size_without_a_bound_has_pythons_value():
    class Net(torch.nn.Module):
        def forward(self, n):
            return torch.zeros(()) + (1 - 0.999999**n) + (1 if math.sqrt(n) > 3000 else 0)

    program = export_to_stablehlo(Net(), (5,), dynamic_shapes=(Dim("n", min=1),))
    for n in (1, 3000**2, 3000**2 + 1):
        torch.testing.assert_close(program(n), Net()(n), rtol=1e-6, atol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_formula_is_a_loop(target):
    def model(x):
        average = 0.1 * len(x)
        for value in x[0].tolist():
            average = abs(0.9 * average - value / 3)
        return x * 0 + ((average + 1e8) - 1e8) + int(average * 1e12) % 1000

    case = Case(model, f32(N, 12))
    assert any(op.name == "while" for op in case.export().polymorphic.main.walk())
    check(case, target, places=["max"])


def scaled_to_its_range(x):
    low, high = x.min().item(), x.max().item()
    return (x - low) / (high - low + 1e-6)


ORDINARY = {
    "attention": lambda x: x * len(x) ** -0.5 / math.sqrt(len(x)),
    "grid": lambda x: x * (1 - 1 / len(x)),
    "item": lambda x: x / x.max().item(),
    "range": scaled_to_its_range,
    "norm": lambda x: x / (x.norm().item() + 1e-6) + x / (x.std().item() + 1e-6),
    "scale": lambda x: x / (x.abs().max().item() / 127),
    "threshold": lambda x: x + 1 if math.exp(x.mean().item()) * 3 > 0.1 else x,
}


@pytest.mark.parametrize("model", ORDINARY.values(), ids=list(ORDINARY))
def test_ordinary_floats_stay_in_float32(model):
    case = Case(model, f32(Dim("n", min=2)))
    assert not is_emulated(case.export())
    check(case, "tflite")


def test_a_file_for_the_gpu_gives_pythons_result_or_an_error():
    model = of_items(lambda a, b: int(a * 10) + (1 - 0.9 * b))
    file = to_tflite(Case(model, pair([0.5, 0.25])).export(), target="gpu")
    assert_as_in_python(file, model, [(0.55, 0.3), (0.1, 2.0)])
    with pytest.raises(hlo_export.InputError, match="another result than Python"):
        file(pair([0.7, 0.3]))


def random_formula(chance, depth):
    if depth == 0:
        return chance.choice(["a", "a", "b", repr(chance.choice([0.1, 0.3, 10.0, 0.5, 1e8, -0.7, 1e-8]))])
    x, y = random_formula(chance, depth - 1), random_formula(chance, chance.randrange(depth))
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} % {})", "({} // {})"] * 2
    forms += ["abs({})", "math.sqrt(abs({}))", "{} ** 2", "math.tanh({})", "max({}, {})"]
    return chance.choice(forms).format(x, y)


@pytest.mark.parametrize("seed", range(8))
def test_random_formulas_have_pythons_value(seed):
    chance = random.Random(seed)
    x, y = (random_formula(chance, depth) for depth in (chance.randint(1, 3), chance.randint(0, 1)))
    text = chance.choice([x, f"1 if {x} {chance.choice(['<', '>=', '=='])} {y} else 2"])
    model = of_items(eval(f"lambda a, b: {text}"))

    def runs(values):
        try:
            return model(pair(values)) is not None
        except (ArithmeticError, RuntimeError):
            return False

    if pairs := list(filter(runs, PAIRS)):
        assert_as_in_python(runnable(Case(model, pair(pairs[0])), "tflite"), model, pairs)


OF_SEVERAL_SIZES = {
    "exact-quotients": lambda x: x.view(int(x.numel() / len(x) / x.shape[2]), -1),
    "root-of-a-quotient": lambda x: x.flatten()[: int(math.sqrt(x.numel() / (len(x) * 1.0)))],
    "root-of-an-area": lambda x: x.flatten()[: int(math.sqrt(x.shape[1] * x.shape[2]))],
    "ratio": lambda x: x.flatten()[: int(len(x) * x.shape[1] / x.shape[2] * 0.7)],
}


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("function", OF_SEVERAL_SIZES.values(), ids=list(OF_SEVERAL_SIZES))
def test_a_float_of_several_sizes_is_rounded_at_all_of_them(function, target):
    case = Case(function, f32(*(Dim(name, min=1, max=3000) for name in "abc")))
    places = [(1, 1, 1), (90, 7, 7), (2, 3000, 3), (3, 2, 2999)]  # 90 * 0.7 is just below 63
    check(case, target, [dict(zip("abc", place, strict=True)) for place in places])


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_a_pad_to_the_next_power_of_two(target):
    def padded(x):
        return torch.nn.functional.pad(x, (0, 2 ** math.ceil(math.log2(len(x))) - len(x)))

    check(Case(padded, f32(Dim("n", min=1, max=512))), target, [{"n": n} for n in (1, 3, 64, 65, 512)])


@pytest.mark.parametrize(
    "most", [120, pytest.param(5000, marks=pytest.mark.slow)], ids=["from-a-table", "emulated"]
)
def test_a_hypotenuse_is_rounded_only_once(most):
    """The root of the rounded squares of 66 * 0.1 and 88 * 0.1 is above 11."""
    case = Case(
        lambda x, y: torch.tensor(math.ceil(math.hypot(len(x) * 0.1, len(y) * 0.1))),
        *(f32(Dim(name, min=0, max=most)) for name in "ab"),
    )
    check(case, "tflite", [{"a": 3 * n, "b": 4 * n} for n in (0, 1, 22, 26, 30)])


def test_the_emulated_hypotenuse_is_pythons():
    draw = np.random.default_rng(0)
    wide = draw.normal(size=(3, 3000)) * 10.0 ** draw.integers(-300, 300, 3000)
    special = np.transpose(list(itertools.product([0, math.inf, math.nan, -2, 1e308], repeat=2)))
    for sides in wide, wide[:2], wide[:1], special:
        with np.errstate(all="ignore"):
            got = hypot.exactly(apply_to_arrays, *sides)
        np.testing.assert_array_equal(got, list(map(math.hypot, *sides)))
