"""Emulated float64 against Python's own, bit for bit, on each consumer."""

import functools
import itertools
import math
import operator
import random
import struct
import sys

import numpy as np
import pytest
import sympy

import hlo_export
from lowering.ir import FLOAT32, FLOAT64, INT64, Builder, Module
from lowering.library.softfloat import arithmetic, functions, storage
from shape_inference import SizeEnv

ROUNDS = 150
EDGES = [0.0, 5e-324, sys.float_info.min, 0.1, 0.5, 1.0, 1.5, 2.0, 3.0, 2.0**53, sys.float_info.max, math.inf]
EDGES = [*EDGES, *(-x for x in EDGES), math.nan]


def random_float(chance):
    kind = chance.randrange(5)
    if kind == 0:
        return struct.unpack("d", chance.randbytes(8))[0]
    if kind == 1:  # few bits, which lead to ties
        return math.ldexp(chance.randint(-(2**27), 2**27) >> chance.randrange(27), chance.randint(-30, 30))
    if kind == 2:
        return round(chance.uniform(-30, 30), chance.randrange(4))
    if kind == 3:
        return 1 + chance.randint(-9, 9) * 2.0 ** -chance.randint(20, 52)
    return chance.gauss(0, 1) * 10 ** chance.uniform(-8, 8)


def operands(count):
    chance = random.Random(count)
    yield from itertools.product(EDGES, repeat=count)
    for _ in range(ROUNDS):
        x, y = random_float(chance), random_float(chance)
        yield (x, y)[:count]
        yield (x, -x * (1 + chance.randint(-4, 4) * 2.0 ** -chance.randint(1, 53)))[-count:]


def compiled(build, target, *dtypes):
    b = Builder(SizeEnv())
    result = build(*(b.parameter(dtype, ()) for dtype in dtypes))
    result = storage.store(result) if isinstance(result, arithmetic.Double) else result
    program = hlo_export.Program(Module.bare(b.finish([result]), b.sizes))
    run = hlo_export.to_tflite(program) if target == "tflite" else program

    def call(*values):
        (array,) = run(*map(np.asarray, values, dtypes))
        return storage.from_array(array) if array.ndim else array.item()

    return call


def on_doubles(operation, count, target):
    return compiled(lambda *xs: operation(*map(arithmetic.from_float, xs)), target, *[FLOAT64] * count)


def assert_agrees(ours, pythons, cases):
    """`repr` tells the zeros apart, and takes all NaNs for one."""
    for values in cases:
        try:
            wanted = pythons(*values)
        except (ArithmeticError, ValueError):
            continue
        assert repr(ours(*values)) == repr(wanted), values


BINARY = {
    "add": (arithmetic.add, operator.add),
    "multiply": (arithmetic.multiply, operator.mul),
    "divide": (arithmetic.divide, operator.truediv),
    "floordiv": (arithmetic.python_floordiv, operator.floordiv),
    "mod": (arithmetic.python_mod, operator.mod),
    "less": (functools.partial(arithmetic.compare, "LT"), operator.lt),
    "unequal": (functools.partial(arithmetic.compare, "NE"), operator.ne),
}
UNARY = {
    "sqrt": (arithmetic.sqrt, math.sqrt),
    "stored": (lambda x: storage.load(storage.store(x)), float),
    "cents": (lambda x: arithmetic.round_decimal(x, 2), lambda x: round(x, 2)),
    "tens": (lambda x: arithmetic.round_decimal(x, -1), lambda x: round(x, -1)),
}
ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "half_even": round}
targets = pytest.mark.parametrize("target", ["xla", "tflite"])


@targets
@pytest.mark.parametrize("name", [*BINARY, *UNARY])
def test_arithmetic_gives_pythons_bits(name, target):
    (ours, pythons), count = (BINARY[name], 2) if name in BINARY else (UNARY[name], 1)
    assert_agrees(on_doubles(ours, count, target), pythons, operands(count))


@targets
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_floats_round_to_pythons_integers(rounding, target):
    ours = on_doubles(lambda x: arithmetic.to_integer(x, rounding), 1, target)
    assert_agrees(ours, ROUNDINGS[rounding], [(x,) for (x,) in operands(1) if abs(x) < 2**63])


@targets
def test_long_integers_round_to_pythons_floats(target):
    chance = random.Random(0)
    numbers = [0, 2**53 + 1, 2**53 + 3, 2**62 + 513, 2**63 - 1, -(2**63)]
    numbers += [chance.randint(-(2**63), 2**63 - 1) >> chance.randrange(14) for _ in range(ROUNDS)]
    assert_agrees(compiled(arithmetic.from_integer, target, INT64), float, zip(numbers))


@targets
def test_long_integers_divide_and_compare_exactly(target):
    chance = random.Random(0)
    numbers = [0, 1, 3, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1]
    numbers += [chance.randint(-(2**63), 2**63 - 1) >> chance.randrange(60) for _ in range(12)]
    pairs = list(itertools.product(numbers, repeat=2))
    assert_agrees(compiled(arithmetic.divide_integers, target, INT64, INT64), operator.truediv, pairs)

    def is_less(x, y):
        return arithmetic.compare_integer("LT", x, arithmetic.from_float(y))

    assert_agrees(compiled(is_less, target, INT64, FLOAT64), operator.lt, [(x, float(y)) for x, y in pairs])


@targets
def test_float32_goes_in_and_out(target):
    def tenth(x):
        return arithmetic.to_float32(
            arithmetic.divide(arithmetic.from_float(x), arithmetic.constant(x.builder, 0.1))
        )

    with np.errstate(over="ignore", invalid="ignore"):
        singles = [float(np.float32(x)) for (x,) in operands(1) if not 0 < abs(x) < 1e-38]
        assert_agrees(compiled(tenth, target, FLOAT32), lambda x: float(np.float32(x / 0.1)), zip(singles))


def correctly_rounded(name, *values):
    """C libraries differ in the last place, so sympy gives the numbers and Python only the special cases."""
    pythons = getattr(math, name)(*values)
    if not all(map(math.isfinite, values)) or 0 in values or abs(pythons) in (0, 1):
        return pythons
    x, *rest = (sympy.Float(value, 60) for value in values)
    if name == "pow":
        return math.copysign(float(str(abs(x) ** rest[0])), pythons)
    bases = {"log2": 2, "log10": 10}
    return float(
        str((sympy.log(x) / sympy.log(bases[name])).evalf(60) if name in bases else getattr(sympy, name)(x))
    )


@targets
@pytest.mark.parametrize("name", ["exp", "log", "log2", "log10", "sin", "cos", "pow"])
def test_functions_round_correctly(name, target):
    count = 2 if name == "pow" else 1
    ours = on_doubles(getattr(functions, "power" if name == "pow" else name), count, target)
    exact = [(10.0, 22.0), (1000.0, -1.0), (81.0, 0.25), (math.pi, 1.0), (1e22, 0.5)]
    cases = [*operands(count), *(values[:count] for values in exact)]
    near_tie = sys.float_info.max, 0.5  # it takes over 100 bits to round this root
    assert_agrees(ours, functools.partial(correctly_rounded, name), (x for x in cases if x != near_tie))


@targets
def test_tanh_is_within_a_few_places(target):
    ours = on_doubles(functions.tanh, 1, target)
    for (x,) in operands(1):
        assert ours(x) == pytest.approx(math.tanh(x), rel=2**-50, abs=0, nan_ok=True)


def test_an_array_holds_any_float():
    for (x,) in operands(1):
        assert repr(storage.from_array(storage.to_array(x))) == repr(x)
