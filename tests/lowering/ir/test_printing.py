import textwrap

import numpy as np

from lowering.ir import FLOAT32, INT32, Builder, Location, Module
from lowering.ir.printing import format_graph
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.profiles import CPU
from shape_inference import DimRange, SizeEnv, le, symbol

N = symbol("n")


def builder():
    b = Builder(SizeEnv([DimRange("n", 1, 9, 3)]))
    b.location = Location("aten.add", "/home/someone/net.py", 12)
    return b


def text(lines):
    return textwrap.dedent(lines).strip()


def test_a_module_shows_its_sizes_names_and_source_lines():
    b = builder()
    x = b.parameter(FLOAT32, (N, 4))
    b.require(le(2, N))
    y = x + b.constant(np.ones((1, 4), np.float32), name="bias")
    module = Module.bare(b.finish([b.slice_axis(y, 0, 1, N)]), b.sizes)
    module.inputs = ["x"]
    assert str(module) == text("""
        dim n in [1, 9]
        require 2 <= n  # net.py:12
        graph(%0 x: f32[n, 4]) {
          %1 = constant value=[[1.0, 1.0, 1.0, 1.0]] name='bias' : f32[1, 4]  # net.py:12
          %2 = broadcast_in_dim %1 dims=[0, 1] : f32[n, 4]  # net.py:12
          %3 = add %0, %2 : f32[n, 4]  # net.py:12
          %4 = slice %3 start=[1, 0] limit=[n, 4] stride=[1, 1] : f32[n - 1, 4]  # net.py:12
          return %4
        }""")


def test_regions_nest_and_a_shared_body_is_shown_once():
    b = builder()
    x = b.parameter(FLOAT32, ())

    def square(value):
        return b.composite("hlo_export.square", [value], {}, lambda v: [v * v])

    graph = b.finish(b.cond(x < 0, lambda: square(*square(x)), lambda: [x]))
    assert format_graph(graph, locations=False) == text("""
        graph(%0: f32[]) {
          %1 = constant value=0.0 : f32[]
          %2 = compare %0, %1 direction='LT' : bool[]
          %3 = if %2 : f32[]
            then() {
              %4 = hlo_export.square %0 body=0 : f32[]
              %5 = hlo_export.square %4 body=0 : f32[]
              return %5
            }
            else() {
              return %0
            }
          return %3
        }
        body 0 (%0: f32[]) {
          %1 = multiply %0, %0 : f32[]
          return %1
        }""")
    assert "body" not in format_graph(graph, bodies=False)


def test_the_text_of_users_stays_on_its_line():
    b, odd = builder(), "a\n  return %0\x1b[2J\u2028\udc80"
    b.location = Location("", odd, 1)
    x = b.parameter(INT32, ())
    b.check(x < b.constant(np.int32(3), name=odd), odd)
    module = Module.bare(b.finish(b.composite(odd, [x], {odd: odd}, lambda v: [v])), b.sizes)
    module.inputs = [odd]
    lines = str(module).splitlines()
    assert len(lines) == 11
    assert all(line.isprintable() for line in lines)


def test_a_tflite_subgraph_shows_its_constants_before_their_readers():
    b = builder()
    e = Emitter(b.sizes, CPU)
    e.location = b.location
    x = e.parameter(FLOAT32, (N, 4))
    assert str(e.finish([x], [e.binary("ADD", x, e.constant(2, FLOAT32))])) == text("""
        subgraph(%0: f32[n, 4]) {
          %1 = constant value=2.0 : f32[]
          %2 = ADD %0, %1 : f32[n, 4]  # net.py:12
          return %2
        }""")
