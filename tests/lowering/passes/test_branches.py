"""Merging the graphs of a branch's two sides, and emitting the result, without a tracer."""

import numpy as np

from hlo_export import Program
from lowering.ir import FLOAT32, Builder, Module
from lowering.passes.branches.alignment import aligned
from lowering.passes.branches.emission import emit
from lowering.passes.branches.guarded import Guarded
from lowering.passes.branches.merging import merge
from shape_inference import DimRange, SizeEnv, eq, le, mod, ne, symbol
from tests.harness.graphs import assert_prints

N = symbol("n")
DIMS = {"n": DimRange("n", 1, 8, 3)}


def path(function):
    b = Builder(SizeEnv(DIMS.values()))
    return Guarded(b.finish([function(b, b.parameter(FLOAT32, (N,)))]), dict(DIMS))


def merged(test, if_true, if_false):
    return merge(path(if_true), path(if_false), test, shared=0, context=[])


def emitted(guarded):
    return emit(guarded, SizeEnv(DIMS.values()))


def assert_computes(graph, reference):
    program = Program(Module.bare(graph, SizeEnv(DIMS.values())))
    for n in range(1, 9):
        x = np.linspace(1, 2, n, dtype=np.float32)
        np.testing.assert_allclose(program.run(x)[0], reference(x), rtol=1e-5, strict=True)


def chain(*names):
    def apply(b, x):
        for name in names:
            x = b.elementwise(name, x)
        return x

    return apply


def test_ops_that_do_the_same_work_are_paired():
    graphs = [path(chain("sine", "sqrt", "tanh")).graph, path(chain("sine", "tanh", "log")).graph]
    pairs = aligned(graphs, 0, *(graph.ops for graph in graphs))
    names = [tuple(op and op.name for op in pair) for pair in pairs]
    assert names == [("sine", "sine"), ("sqrt", None), ("tanh", "tanh"), (None, "log")]


def test_only_what_differs_goes_into_the_if():
    guarded = merged(le(N, 4), chain("sine", "sqrt", "tanh"), chain("sine", "log", "tanh"))
    assert {op.name: when for op, when in guarded.when.items()} == {"sqrt": le(N, 4), "log": le(5, N)}
    graph = emitted(guarded)
    wanted = """
        graph(%0: f32[n]) {
          %1 = sine %0 : f32[n]
          %2 = size size=n : i64[]
          %3 = constant value=4 : i64[]
          %4 = compare %2, %3 direction='LE' : bool[]
          %5 = if %4 : f32[n]
            then() {
              %6 = sqrt %1 : f32[n]
              return %6
            }
            else() {
              %7 = log %1 : f32[n]
              return %7
            }
          %8 = tanh %5 : f32[n]
          return %8
        }"""
    assert_prints(graph, wanted)
    assert_computes(graph, lambda x: np.tanh((np.sqrt if len(x) <= 4 else np.log)(np.sin(x))))


def test_equal_sides_need_no_branch():
    graph = emitted(merged(le(N, 4), chain("sine"), chain("sine")))
    assert [op.name for op in graph.ops] == ["sine"]


def test_an_op_that_does_nothing_on_the_other_side_runs_on_both():
    guarded = merged(ne(mod(N, 4), 0), lambda b, x: b.pad_axis(x, 0, 0, mod(-N, 4)), chain())
    graph = emitted(guarded)
    assert [op.name for op in graph.ops] == ["constant", "pad"]
    assert_computes(graph, lambda x: np.pad(x, (0, -len(x) % 4)))


def test_a_size_that_differs_becomes_one_formula():
    graph = emitted(
        merged(le(5, N), lambda b, x: b.slice_axis(x, 0, 0, 5), lambda b, x: b.slice_axis(x, 0, 0, N - 1))
    )
    assert [op.name for op in graph.ops] == ["slice"]
    assert_computes(graph, lambda x: x[:5] if len(x) >= 5 else x[:-1])


def test_a_side_that_is_ill_formed_at_other_sizes_still_compiles_there():
    def differences(b, x):
        return b.slice_axis(x, 0, 3, N) - b.slice_axis(x, 0, 0, N - 3)

    graph = emitted(merged(le(4, N), differences, chain("negate")))
    assert_computes(graph, lambda x: x[3:] - x[:-3] if len(x) >= 4 else -x)


def test_a_merged_graph_merges_again():
    inner = merge(path(chain("sine")), path(chain("sqrt")), eq(N, 2), shared=0, context=[le(N, 4)])
    graph = emitted(merge(inner, path(chain("log")), le(N, 4), shared=0, context=[]))
    assert_computes(graph, lambda x: (np.sin if len(x) == 2 else np.sqrt if len(x) <= 4 else np.log)(x))
