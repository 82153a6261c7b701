import numpy as np
import pytest
import torch

import hlo_export
from lowering.ir import BOOL, FLOAT32, INT32, OPS, Builder, Graph, Module
from lowering.ir.operand_rules import OPERAND_RULES
from lowering.ir.stages import run_passes
from lowering.ir.verifier import InvalidGraph
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.profiles import CPU
from shape_inference import DimRange, SizeEnv, symbol

ILL_TYPED = {
    "mixed-parts": (lambda b, x: b.concatenate([x, b.iota(x.shape)], 0), "one element type"),
    "mixed-product": (lambda b, x: b.dot_general(x, b.iota(x.shape), ([0], [0])), "one element type"),
    "float-indices": (lambda b, x: b.take(x, x, 0), "indices must be integer"),
    "float-condition": (lambda b, x: b.select(x, x, 0), "condition must be bool"),
    "float-logic": (lambda b, x: x & x, "must be bool or integer"),
    "integer-sine": (lambda b, x: b.elementwise("sine", b.iota(x.shape)), "must be float or complex"),
    "narrower-bits": (lambda b, x: b.bitcast(x, torch.int8), "one width"),
    "no-such-axis": (lambda b, x: b.reduce(x, "add", [1]), "not distinct axes"),
    "no-such-combiner": (lambda b, x: b.reduce(x, "mean", [0]), "its combiner"),
    "no-such-direction": (lambda b, x: b.compare("<", x, x), "its direction"),
    "in-a-branch": (lambda b, x: b.cond(b.reduce(x > 0, "or", [0]), lambda: [~x], lambda: [x])[0], "not"),
    "in-a-composite": (lambda b, x: b.composite("mine", [x], {}, lambda y: [y | y])[0], "or"),
}


@pytest.mark.parametrize(("rule", "complaint"), ILL_TYPED.values(), ids=list(ILL_TYPED))
def test_a_rule_that_builds_an_ill_typed_op_is_refused_with_its_line(rule, complaint, monkeypatch):
    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.relu(x)

    monkeypatch.delenv("HLO_EXPORT_CHECK_PASSES")
    rules = {torch.ops.aten.relu.default: rule}
    with pytest.raises(
        hlo_export.LoweringError, match=r"(?s)aten.relu.*ill typed.*test_verifier.py"
    ) as raised:
        hlo_export.export_to_stablehlo(Net().eval(), (torch.ones(4),), rules=rules)
    assert complaint in raised.value.obstacles[0].reason


def test_each_op_with_a_type_rule_says_what_it_accepts():
    assert {name for name, op in OPS.items() if op.shape is not None} <= OPERAND_RULES.keys()


def sound_module():
    b = Builder(SizeEnv([DimRange("n", 1, 9, 3)]))
    x = b.parameter(FLOAT32, (symbol("n"), 4))
    (y,) = b.while_loop([-x], lambda v: b.reduce(v < 9, "and", [0, 1]), lambda v: [v * x])
    return Module.bare(b.finish([b.reduce(y, "add", [0])]), b.sizes)


def reorder(module):
    module.main.ops.reverse()


def repeat_an_op(module):
    module.main.ops.append(module.main.ops[-1])


def change_an_element_type(module):
    module.main.results[0].element = INT32


def change_a_size(module):
    module.main.results[0].shape = (5,)


def leak_from_a_region(module):
    module.main.results = module.main.ops[1].regions[1].results


def drop_a_carried_value(module):
    module.main.ops[1].regions[1].results = []


def forget_a_dim(module):
    module.sizes = SizeEnv()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (reorder, "not defined before it"),
        (repeat_an_op, "a second time"),
        (change_an_element_type, "element type float32"),
        (change_a_size, r"shape \[4\]"),
        (leak_from_a_region, "does not define"),
        (drop_a_carried_value, "keep their types"),
        (forget_a_dim, "uses n"),
    ],
)
def test_the_suite_names_the_pass_that_damages_a_graph(damage, complaint):
    def sound(module):
        return sound_module()

    def faulty(module):
        module = sound_module()
        damage(module)
        return module

    with pytest.raises(InvalidGraph, match=f"after demo.faulty: .*{complaint}"):
        run_passes("demo", [sound, faulty, sound], sound_module())


def test_a_composite_may_not_use_outer_values():
    b = Builder(SizeEnv())
    x = b.parameter(BOOL, ())
    results = b.append("composite", [], {"name": "leaky"}, [(BOOL, ())], [Graph([], [], [x])])
    with pytest.raises(InvalidGraph, match="does not define"):
        Module.bare(b.finish(results), b.sizes).verify()


def test_a_tflite_graph_is_verified_too():
    e = Emitter(SizeEnv(), CPU)
    x = e.parameter(FLOAT32, (4,))
    main = e.finish([x], [e.unary("TANH", e.binary("ADD", x, 2))])
    main.verify()
    main.nodes[0].inputs[1] = e.constant(np.int32(2))
    with pytest.raises(InvalidGraph, match="ADD mixes element types"):
        main.verify()
    main.nodes.reverse()
    with pytest.raises(InvalidGraph, match="TANH reads a tensor that is not written"):
        main.verify()
