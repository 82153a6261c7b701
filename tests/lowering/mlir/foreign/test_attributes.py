"""Attributes and bodies that JAX's usual functions do not reach, many of them drawn at random."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo_export
from tests.harness.foreign import assert_same, check_text, converted, drawn

SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed >= 4 else ()) for seed in range(40)]
EDGES = np.array(
    [-np.nan, -np.inf, -7e4, -2.5, -0.5, -0.0, 0, 1e-6, 0.49999997, 1.5, 2.5, 65519, 65520, np.inf, np.nan],
    "f",
)


def check(function, *arrays):
    check_text(jax.jit(function, keep_unused=True).lower(*arrays).as_text(), *arrays)


def module(arguments, results, body):
    return f"func.func @main({arguments}) -> ({results}) {{\n{body} : {results}\n}}"


def _subset(random, items):
    return [item for item in items if random.random() < 0.5]


def _layout(random):
    """An operand's shape, indices, the window, and the numbers that gather and scatter share."""
    shape, batch = random.integers(2, 5, 4).tolist(), random.integers(1, 4, random.integers(0, 3)).tolist()
    paired = [int(random.integers(4))] if random.random() < 0.5 else []
    partners = [int(random.integers(len(batch) + 1))] * len(paired)
    for axis, partner in zip(paired, partners, strict=True):
        batch.insert(partner, shape[axis])
    free = [axis for axis in range(4) if axis not in paired]
    collapsed, mapped = _subset(random, free), random.permutation(free)[: random.integers(1, 4)].tolist()
    extents = [
        1 if axis in collapsed + paired else int(random.integers(1, shape[axis] + 1)) for axis in range(4)
    ]
    window = [extents[axis] for axis in free if axis not in collapsed]
    offsets = sorted(random.permutation(len(batch) + len(window))[: len(window)].tolist())
    indices = random.integers(-1, 3, [*batch, len(mapped)]).astype(random.choice(["int8", "int32", "uint32"]))
    return shape, indices, extents, [tuple(each) for each in (offsets, collapsed, mapped, paired, partners)]


@pytest.mark.parametrize("seed", SEEDS)
def test_gather_and_scatter(seed):
    shape, indices, extents, numbers = _layout(random := np.random.default_rng(seed))
    reading, writing = lax.GatherDimensionNumbers(*numbers), lax.ScatterDimensionNumbers(*numbers)

    def function(x, indices):
        found = lax.gather(x, indices, reading, extents, mode="promise_in_bounds")
        scatters = lax.scatter_add, lax.scatter_min, lax.scatter_sub
        return found, *(
            scatter(x, indices, found + 1, writing, mode="promise_in_bounds") for scatter in scatters
        )

    check(function, drawn(random, shape, np.float32), indices)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    random = np.random.default_rng(seed)
    rank, dtype = int(random.integers(1, 4)), [np.float32, np.float32, np.int32][seed % 3]
    groups = [(1, 1), (2, 1), (1, 2), (1, 1)][seed % 4]
    orders = [tuple(random.permutation(rank + 2).tolist()) for _ in range(3)]
    shapes = [2, 4, *random.integers(5, 8, rank)], [6, 4 // groups[0], *random.integers(1, 4, rank)]
    x, kernel = (
        drawn(random, shape, dtype).transpose(np.argsort(order)).copy()
        for shape, order in zip(shapes, orders, strict=False)
    )
    stride, spread, dilation = random.integers(1, 3, (3, rank)).tolist()
    padding, numbers = random.integers(-1, 3, (rank, 2)).tolist(), lax.ConvDimensionNumbers(*orders)

    def function(x, given):
        return [
            lax.conv_general_dilated(x, each, stride, padding, spread, dilation, numbers, *groups)
            for each in (given, kernel)
        ]

    check(function, x, kernel)


@pytest.mark.parametrize("seed", SEEDS)
def test_reduce_window(seed):
    random = np.random.default_rng(seed)
    window, stride, spread, dilation = random.integers(1, 3, (4, 3)).tolist()
    lists = window, stride, random.integers(0, 2, (3, 2)).tolist(), spread if seed % 2 else None, dilation

    def function(x):
        bodies = (-np.inf, lax.max), (0.0, lax.add), (0.0, lambda a, c: jnp.maximum(jnp.abs(a), jnp.abs(c)))
        return [lax.reduce_window(x, np.float32(start), body, *lists) for start, body in bodies]

    check(function, drawn(random, (4, 5, 3), np.float32))


def test_negative_and_interior_padding():
    check(lambda x: lax.pad(x, 7.0, [(-1, 2, 1), (3, -2, 2)]), np.arange(12, dtype="f").reshape(3, 4))


def test_a_reduction_starts_from_its_initial_value():
    check(
        lambda x, start: [lax.reduce(x, start, body, (1,)) for body in (lax.add, lax.max)],
        np.ones((2, 3), "f"),
        np.float32(5),
    )


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE"])
def test_triangular_solve(left, transpose):
    kind, flags = "tensor<2x3x3xf32>", f"left_side = {left}, lower = false, unit_diagonal = {left}".lower()
    body = f"""%x = "stablehlo.triangular_solve"(%a, %b)
        {{{flags}, transpose_a = #stablehlo<transpose {transpose}>}} : ({kind}, {kind}) -> {kind}
        return %x"""
    a, rhs = drawn(np.random.default_rng(0), (2, 2, 3, 3), np.float32)
    check_text(module(f"%a: {kind}, %b: {kind}", kind, body), a + 4 * np.eye(3, dtype="f"), rhs)


def test_rounding_at_the_edges():
    def function(x):
        formats = (5, 10), (8, 7), (4, 3)
        rounded = [lax.round(x), *(lax.reduce_precision(x, *each) for each in formats)]
        return [
            lax.bitcast_convert_type(jnp.where(x == x, y, 0) + 0.0 * (y == 0), jnp.int32) & 0x7FFFFFFF
            for y in rounded
        ]

    check(function, EDGES)


def test_bits_of_other_widths():
    def function(x):
        pieces = lax.bitcast_convert_type(x, jnp.uint8)
        return pieces, lax.bitcast_convert_type(pieces[:, ::-1], jnp.int32)

    check(function, np.array([1.5, -3e9, 0], "f"))


def test_nan_and_zeros_in_a_sort():
    check(
        lambda x: (jnp.argsort(x), jnp.argsort(x, descending=True), x.argmax(), x.argmin()),
        np.roll(EDGES[::-1], 4),
    )


@pytest.mark.parametrize(
    "comparator",
    [
        "%r = stablehlo.compare GT, %p, %q, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>",
        "%r = stablehlo.compare LT, %j, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>",
        """%d = stablehlo.subtract %i, %j : tensor<i32>
        %z = stablehlo.constant dense<0> : tensor<i32>
        %r = stablehlo.compare LT, %d, %z : (tensor<i32>, tensor<i32>) -> tensor<i1>""",
    ],
    ids=["total order", "swapped", "no key"],
)
def test_comparators(comparator):
    kinds = "tensor<15xf32>, tensor<15xi32>"
    body = f"""%s:2 = "stablehlo.sort"(%x, %k) ({{
        ^bb0(%p: tensor<f32>, %q: tensor<f32>, %i: tensor<i32>, %j: tensor<i32>):
        {comparator}
        stablehlo.return %r : tensor<i1>
        }}) {{is_stable = true}} : ({kinds}) -> ({kinds})
        return %s#0, %s#1"""
    check_text(
        module("%x: tensor<15xf32>, %k: tensor<15xi32>", kinds, body), EDGES, np.arange(15, dtype="i") % 4
    )


def test_a_reversed_window():
    body = """%y = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
        window = {reverse = [1]} {feature_group_count = 1 : i64, batch_group_count = 1 : i64}
        : (tensor<1x1x3xf32>, tensor<1x1x2xf32>) -> tensor<1x1x2xf32>
        return %y"""
    program = hlo_export.load(
        module("%x: tensor<1x1x3xf32>, %k: tensor<1x1x2xf32>", "tensor<1x1x2xf32>", body)
    )
    assert program.run(np.array([[[1, 2, 3]]], "f"), np.array([[[1, 10]]], "f"))[0].tolist() == [[[12, 23]]]


def _run_both(text, *arrays):
    program = hlo_export.load(text)
    assert_same(converted(program).run(*arrays), results := program.run(*arrays))
    return [x.tolist() for x in results]


@pytest.mark.parametrize(("index", "wanted"), [(-1, 30), (0, 10), (1, 20), (2, 30), (9, 30)])
def test_a_case_out_of_range_takes_the_last_branch(index, wanted):
    branches = ", ".join(
        f"{{%c = stablehlo.constant dense<{n}> : tensor<i32>\nstablehlo.return %c : tensor<i32>}}"
        for n in (10, 20, 30)
    )
    body = f'%r = "stablehlo.case"(%i) ({branches}) : (tensor<i32>) -> tensor<i32>\nreturn %r'
    assert _run_both(module("%i: tensor<i32>", "tensor<i32>", body), np.array(index, "i")) == [wanted]


def test_tuples_tokens_composites_and_if():
    pair = "tuple<tensor<i1>, tuple<tensor<f32>>>"
    text = f"""func.func @main(%t: {pair}) -> tuple<tensor<f32>, tensor<f32>> {{
        %token = stablehlo.after_all : !stablehlo.token
        %p = stablehlo.get_tuple_element %t[0] : ({pair}) -> tensor<i1>
        %u = stablehlo.get_tuple_element %t[1] : ({pair}) -> tuple<tensor<f32>>
        %x = stablehlo.get_tuple_element %u[0] : (tuple<tensor<f32>>) -> tensor<f32>
        %y = "stablehlo.if"(%p) ({{
          %n = stablehlo.composite "hlo_export.gelu" %x {{decomposition = @f}} : (tensor<f32>) -> tensor<f32>
          stablehlo.return %n : tensor<f32>
        }}, {{stablehlo.return %x : tensor<f32>}}) : (tensor<i1>) -> tensor<f32>
        %r = stablehlo.tuple %y, %x : tuple<tensor<f32>, tensor<f32>>
        return %r : tuple<tensor<f32>, tensor<f32>>
    }}
    func.func private @f(%x: tensor<f32>) -> tensor<f32> {{
        %y = stablehlo.negate %x : tensor<f32>
        return %y : tensor<f32>
    }}"""
    assert _run_both(text, np.array(True), np.array(2, "f")) == [-2, 2]
    assert _run_both(text, np.array(False), np.array(2, "f")) == [2, 2]


def test_quantised_ops_compute_in_floats():
    each, whole = (
        "tensor<2x!quant.uniform<i8:f32:0, {0.5:-3, 0.25}>>",
        "tensor<2x!quant.uniform<u8:f32, 2.0:100>>",
    )
    body = f"""%q = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> {each}
        %d = stablehlo.uniform_dequantize %q : ({each}) -> tensor<2xf32>
        %w = stablehlo.uniform_quantize %d : (tensor<2xf32>) -> {whole}
        %c = stablehlo.constant() {{value = dense<[101, 90]> : tensor<2xi8>}} : () -> {whole}
        %s = stablehlo.add %w, %c : {whole}
        %y = stablehlo.uniform_dequantize %s : ({whole}) -> tensor<2xf32>
        return %d, %y"""
    text = module("%x: tensor<2xf32>", "tensor<2xf32>, tensor<2xf32>", body)
    assert _run_both(text, np.array([3.4, 99], "f")) == [[3.5, 31.75], [6, 12]]


def test_quantised_products_have_results_of_32_bits():
    image, kernel = (
        "tensor<1x1x3x!quant.uniform<i8:f32, 0.5:3>>",
        "tensor<1x1x2x!quant.uniform<i8:f32, 0.25>>",
    )
    total, product = (f"tensor<{shape}x!quant.uniform<i32:f32, 0.125>>" for shape in ("1x1x2", "1x3x2"))
    body = f"""%q = stablehlo.uniform_quantize %x : (tensor<1x1x3xf32>) -> {image}
        %w = stablehlo.constant() {{value = dense<[[[127, -2]]]> : tensor<1x1x2xi8>}} : () -> {kernel}
        %c = stablehlo.convolution(%q, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {{}}
            {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({image}, {kernel}) -> {total}
        %d = stablehlo.dot_general %q, %w, batching_dims = [0] x [0], contracting_dims = [1] x [1]
            : ({image}, {kernel}) -> {product}
        %y = stablehlo.uniform_dequantize %c : ({total}) -> tensor<1x1x2xf32>
        %z = stablehlo.uniform_dequantize %d : ({product}) -> tensor<1x3x2xf32>
        return %y, %z"""
    text = module("%x: tensor<1x1x3xf32>", "tensor<1x1x2xf32>, tensor<1x3x2xf32>", body)
    x, w = np.array([60, -1.5, 2], "f"), np.array([31.75, -0.5])
    assert _run_both(text, x[None, None]) == [[[np.correlate(x, w).tolist()]], [np.outer(x, w).tolist()]]


def test_levels_of_32_bits_saturate():
    wide = "tensor<4x!quant.uniform<i32:f32, 0.5:-1>>"
    body = f"%q = stablehlo.uniform_quantize %x : (tensor<4xf32>) -> {wide}\nreturn %q"
    got = _run_both(module("%x: tensor<4xf32>", wide, body), np.array([1e20, -1e20, 1e6, 1.25], "f"))
    assert got == [[2**31 - 1, -(2**31), 1_999_999, 1]]


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.complex64, np.float16, np.bool_, np.uint8])
def test_constants_of_every_spelling(dtype, count):
    array = drawn(np.random.default_rng(0), count, dtype)
    array[0] = np.inf if np.dtype(dtype).kind in "cfV" else 1
    (got,) = hlo_export.load(jax.export.export(jax.jit(lambda: array))().mlir_module()).run()
    assert got.dtype == array.dtype and got.tobytes() == array.tobytes()


def test_a_constant_in_a_resource():
    body = "%c = stablehlo.constant dense_resource<w> : tensor<2xi16>\nreturn %c"
    text = (
        module("", "tensor<2xi16>", body) + '{-# dialect_resources: {builtin: {w: "0x020000000100FFFF"}} #-}'
    )
    assert hlo_export.load(text).run()[0].tolist() == [1, -1]


def test_an_axis_that_may_be_1_broadcasts_when_it_is():
    body = """%s = stablehlo.constant dense<[3]> : tensor<1xi64>
        %y = stablehlo.dynamic_broadcast_in_dim %x, %s, dims = [0]
        : (tensor<?xf32>, tensor<1xi64>) -> tensor<3xf32>
        return %y"""
    text = module("%x: tensor<?xf32>", "tensor<3xf32>", body)
    assert _run_both(text, np.array([4], "f")) == [[4, 4, 4]]
    assert _run_both(text, np.array([4, 5, 6], "f")) == [[4, 5, 6]]
    with pytest.raises(hlo_export.ShapeError):
        hlo_export.load(text).run(np.ones(2, "f"))


def test_a_size_that_comes_from_values():
    body = """%y = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
        return %y"""
    text = module("%n: tensor<1xi32>", "tensor<?xi32>", body)
    assert _run_both(text, np.array([3], "i")) == [[0, 1, 2]]
    with pytest.raises(hlo_export.InputError):
        hlo_export.load(text).run(np.array([-1], "i"))
