"""Composites and custom calls of the user's own."""

import re
import uuid

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hlo_export
from hlo_export import ExportError, LoweringError, StableHLOCompositeBuilder, export_to_stablehlo, xla
from tests.harness import BATCH, SEQ, TARGETS, Case, assert_matches, bare_xla, check, f32, i64

aten = torch.ops.aten
ROWS = f32(BATCH, SEQ, 4)


def found(program, name):
    return [op for op in program.polymorphic.main.walk() if name in (op.kind, op.attributes.get("target"))]


def lines(text, name):
    return [
        line for line in text.splitlines() if re.search(f'composite "{name}"|custom_call @"?{name}', line)
    ]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4)

    def forward(self, x):
        builder = StableHLOCompositeBuilder("acme.attention", {"scale": 0.5, "heads": [1, 2], "mode": "full"})
        q, k, v = builder.mark_inputs(x, x, x.cos())
        weights = (q @ k.transpose(1, 2) * 0.5).softmax(-1)
        y, weights = builder.mark_outputs(self.out(weights @ v), weights)
        return q + y, weights


@pytest.mark.parametrize("target", TARGETS)
def test_marks_run_by_their_decomposition(target):
    check(Case(Attention(), ROWS), target)


def test_marks_make_one_composite_that_takes_the_inputs_and_then_the_weights():
    program = Case(Attention(), ROWS).export()
    assert [op.kind for op in program.polymorphic.main.ops if op.name != "constant"] == [
        "cosine",
        "acme.attention",
        "add",
    ]
    (op,) = found(program, "acme.attention")
    assert op.operands[0] is op.operands[1] and len(op.results) == 2
    assert [x.op.attributes["name"] for x in op.operands[3:]] == ["function.out.weight", "function.out.bias"]
    assert set(op.regions[0].parameters) <= op.regions[0].users().keys()
    (line,) = lines(program.text(), "acme.attention")
    assert '{heads = dense<[1, 2]> : tensor<2xi64>, mode = "full", scale = 5.000000e-01 : f32}' in line


@pytest.mark.parametrize("dynamism", ["polymorphic", "bounded", "padded"])
def test_a_composite_survives_saving_and_refining(dynamism, tmp_path):
    case = Case(Attention(), ROWS)
    program = case.export(dynamism=dynamism)
    program.save(tmp_path)
    loaded = hlo_export.load(tmp_path)
    inputs = case.inputs_at("untraced")
    static = loaded.refine(*inputs)
    for text in (loaded.text(), static.text(), bare_xla.text_of(loaded.bytecode())):
        (line,) = lines(text, "acme.attention")
        assert 'mode = "full"' in line
    assert (
        'hlo_export.sizes = "seq"' in loaded.text().partition("@attention_")[2]
    ) or dynamism == "polymorphic"
    assert_matches(static(*inputs), case.module(*inputs))
    assert not lines(bare_xla.text_of(loaded.bytecode(inline_composites=True)), "acme.attention")


def test_another_consumer_refines_and_runs_a_composite():
    case = Case(Attention(), ROWS)
    (x,) = case.inputs_at("max")
    run = bare_xla.compiled(bare_xla.refined(case.export().bytecode(), [x.numpy()]))
    assert_matches(list(map(torch.from_numpy, run([x.numpy()]))), case.module(x))


@pytest.mark.parametrize("namespace", ["xla", "litert_torch"])
@pytest.mark.parametrize("is_exported_program", [False, True])
def test_the_marks_of_other_libraries(namespace, is_exported_program):
    if hasattr(getattr(torch.ops, namespace), "mark_tensor"):
        pytest.skip("the library itself is loaded")

    def marked(x):
        mark, key = getattr(torch.ops, namespace).mark_tensor, uuid.uuid4().hex
        x = mark(x, name="acme.twice", pos=0, id=key, is_input=True, attr=None)
        attr = (("on", True), ("taps", [0.5, 2.0]))
        return [mark(y, "acme.twice", i, key, False, attr) for i, y in enumerate((x * 2, x.sum(1)))]

    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(
            "mark_tensor(Tensor x, str name, int pos, str id, bool is_input, Any? attr=None) -> Tensor"
        )
        library.impl("mark_tensor", lambda x, *place: x, "CompositeExplicitAutograd")
        library.impl("mark_tensor", lambda x, *place: torch.empty_like(x), "Meta")
        case = Case(marked, f32(SEQ, 3))
        if is_exported_program:
            traced = torch.export.export(
                case.module, case.inputs_at("example"), None, dynamic_shapes=case.dynamic_shapes
            )
            module = xla.exported_program_to_stablehlo(traced)
            text = module.get_stablehlo_text()
        else:
            module = case.export()
            text = module.text()
        assert_matches(module(*case.inputs_at("max")), case.module(*case.inputs_at("max")))
    (line,) = lines(text, "acme.twice")
    assert "on = true, taps = dense<[5.000000e-01, 2.000000e+00]> : tensor<2xf32>" in line and ":2 = " in line


def marking(function):
    def marked(x, *others):
        builder = StableHLOCompositeBuilder("acme.op")
        return builder.mark_outputs(function(builder.mark_inputs(x), *others)) + x.sum()

    return marked


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[1] > 7 else x.cumsum(1)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x * self.weight, lambda x: x - self.weight, (x,))


INSIDE = {
    "reshapes": Case(lambda x: marking(lambda y: y.reshape(-1, 2))(x.flatten()), ROWS),
    "nothing": Case(marking(lambda x: x), ROWS),
    "a write to the input": Case(marking(lambda x: x.relu_() * 2), ROWS),
    "another composite": Case(marking(marking(lambda x: x.mean(1))), ROWS),
    "an unmarked input": Case(marking(lambda x, y: x * y), ROWS, ROWS),
    "a branch on a size": Case(marking(Branching()), ROWS),
    "a branch on values": Case(marking(Looping()), ROWS),
    "a size from values": Case(marking(lambda x: x[x > 0].sum()), ROWS),
    "a check": Case(marking(lambda ids, table: table[ids]), i64(SEQ, high=5), f32(5, 2)),
    "only on one path": Case(lambda x: marking(torch.exp)(x[:, 5]) if x.shape[1] > 7 else x[:, 0], ROWS),
}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("target", ["polymorphic", "bounded", "tflite"])
@pytest.mark.parametrize("case", INSIDE.values(), ids=list(INSIDE))
def test_what_may_lie_between_marks(case, target):
    run = check(case, target)
    assert target != "polymorphic" or found(run, "acme.op")


def test_marks_do_not_stop_gradients():
    x = torch.randn(3, requires_grad=True)
    marking(torch.sin)(x).sum().backward()
    assert_matches(x.grad, x.detach().cos() + 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(4, eps=0.25), nn.MultiheadAttention(4, 2, batch_first=True)
        self.branching, self.relu = Branching(), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(x)
        y = self.branching(self.attention(y, y, y, need_weights=False)[0])
        self.relu(y)
        return x + F.gelu(y, approximate="tanh")


COMPOSITES = {
    nn.RMSNorm: ("acme.norm", lambda module: {"epsilon": module.eps}),
    nn.MultiheadAttention: "acme.attention",
    nn.ReLU: "acme.relu",
    Branching: "acme.branching",
    Block: ("acme.block", {"version": 2}),
    aten.gelu: ("acme.gelu", {"fast": True}),
}


@pytest.mark.parametrize("target", TARGETS)
def test_composites_by_class_and_by_op(target):
    program = check(Case(nn.Sequential(Block(), Block()), ROWS), target, composites=COMPOSITES)
    if target == "polymorphic":
        text = program.text()
        assert "epsilon = 2.500000e-01 : f32" in lines(text, "acme.norm")[0]
        assert '{approximate = "tanh", fast = true}' in lines(text, "acme.gelu")[0]
        assert {len(op.operands) for op in found(program, "acme.attention")} == {3 + 4}
        assert all(found(program, name) for name in ("acme.relu", "acme.branching", "acme.block"))
        assert {op.kind for op in program.polymorphic.main.ops} <= {
            "constant",
            "size",
            "compare",
            "if",
            "acme.block",
        }


def test_a_module_that_keeps_state():
    case = Case(nn.BatchNorm1d(4), f32(SEQ, 4))
    case.module.train()
    with pytest.warns(UserWarning):
        program = case.export(composites={nn.BatchNorm1d: "acme.batch_norm"})
    inputs = case.inputs_at("max")
    assert_matches(program(*inputs), case.module(*inputs).detach())
    assert_matches(program.state["function.running_var"], case.module.function.running_var)


@torch.library.custom_op("acme::fold", mutates_args=())
def fold(x: torch.Tensor, scale: float, rows: int, label: str = "a") -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(np.concatenate([x.numpy() * scale] * 2)), x.sum().long() + rows


fold.register_fake(
    lambda x, *options: (
        x.new_empty(2 * len(x.shape[:1]) * x.shape[0], 4),
        x.new_empty((), dtype=torch.int64),
    )
)


@torch.library.custom_op("acme::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: int) -> None:
    x.add_(by)


FOLDING = Case(lambda x: [y + 1 for y in fold(x.sin(), 0.1, x.shape[0])], f32(SEQ, 4))


@pytest.mark.parametrize("custom_calls", [[fold], ["acme"], {torch.ops.acme.fold: "acme.fold.default"}])
def test_a_custom_call_with_dynamic_sizes(custom_calls, tmp_path):
    FOLDING.export(custom_calls=custom_calls).save(tmp_path)
    program = hlo_export.load(tmp_path)
    (line,) = lines(program.text(), "acme.fold.default")
    assert 'mhlo.backend_config = {label = "a", scale = 1.000000e-01 : f64}' in line
    assert (
        "(tensor<?x4xf32>, tensor<i64>, tensor<2xi64>, tensor<0xi64>) -> (tensor<?x4xf32>, tensor<i64>)"
        in line
    )
    static = "(tensor<5x4xf32>, tensor<i64>) -> (tensor<10x4xf32>, tensor<i64>)"
    assert static in lines(program.refine(seq=5).text(), "acme.fold.default")[0]
    with bare_xla.make_ir_context():
        refined = bare_xla.ir.Module.parse(bare_xla.refined(program.bytecode(), [np.zeros((5, 4))]))
        assert static in lines(str(refined), "acme.fold.default")[0]


def test_a_custom_call_returns_what_it_writes():
    def bumped(x):
        bump(x[1:], 2)
        return x * 2

    (op,) = found(Case(bumped, f32(SEQ, 4)).export(custom_calls={bump: "bump"}), "bump")
    assert list(map(repr, op.results)) == ["float32[seq - 1, 4]"]


def test_custom_calls_by_class_and_for_an_aten_op():
    case = Case(nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), ROWS)
    program = case.export(custom_calls={nn.Linear: "linear", aten.softmax: "softmax"})
    linear, softmax = (op for op in program.polymorphic.main.ops if op.name != "constant")
    assert list(map(repr, linear.operands)) == ["float32[batch, seq, 4]", "float32[3, 4]", "float32[3]"]
    assert softmax.attributes == {"target": "softmax", "attributes": '{"dim": 1}'}


def test_a_consumer_that_has_the_kernel_runs_a_custom_call():
    """jaxlib registers LAPACK's LU factorisation, which takes a matrix by columns."""
    import jax

    jax.numpy.linalg.det(np.eye(4, dtype=np.float32))  # loads LAPACK
    schema = "(Tensor x) -> (Tensor, Tensor, Tensor)"
    with torch.library._scoped_library("lapack", "FRAGMENT") as library:
        library.define("lu" + schema)
        ints = {"dtype": torch.int32}
        library.impl(
            "lu", lambda x: (x.clone(), x.new_empty(x.shape[0], **ints), x.new_empty((), **ints)), "Meta"
        )
        case = Case(lambda x: torch.ops.lapack.lu(x)[0].T, f32(SEQ, SEQ))
        program = case.export(custom_calls={torch.ops.lapack.lu: "lapack_sgetrf_ffi"})
    (x,) = case.inputs_at("untraced")
    result = np.array(program.to_jax().call(x.numpy()))
    assert_matches(torch.from_numpy(result), torch.linalg.lu_factor(x.T)[0])


def test_consumers_without_the_kernel_refuse_a_custom_call():
    program = FOLDING.export(custom_calls=[fold])
    attempts = [
        lambda: program(*FOLDING.inputs_at("min")),
        lambda: hlo_export.verify(program),
        lambda: hlo_export.to_tflite(program),
        lambda: FOLDING.export(custom_calls=[fold], dynamism="padded"),
        lambda: FOLDING.export(custom_calls=[fold], dynamism="bounded"),
    ]
    for attempt in attempts:
        with pytest.raises(
            LoweringError, match=r"(?s)custom call 'acme.fold.default'.*test_user_ops.py.*fix"
        ):
            attempt()


def test_a_static_custom_call_stays_in_the_padded_form():
    case = Case(lambda x: fold(x[:2], 0.5, 1)[0].sum() + x, f32(SEQ, 4))
    assert lines(case.export(custom_calls=[fold], dynamism="padded").text(), "acme.fold.default")


def test_a_custom_op_with_a_decomposition_is_a_composite_that_runs():
    rules = {fold: lambda x, scale, rows, label: (torch.cat([x * scale] * 2), x.sum().long() + rows)}
    assert found(check(FOLDING, rules=rules, composites={fold: "acme.fold"}), "acme.fold")


def test_torch_xlas_option_keeps_a_namespace_as_custom_calls(tmp_path):
    traced = torch.export.export(
        FOLDING.module, FOLDING.inputs_at("example"), dynamic_shapes=FOLDING.dynamic_shapes
    )
    xla.save_as_stablehlo(traced, tmp_path, xla.StableHLOExportOptions(custom_ops_allowed_in_graph={"acme"}))
    module = xla.StableHLOGraphModule.load(tmp_path)
    assert lines(module.get_stablehlo_text(), "acme.fold.default")
    with pytest.raises(LoweringError, match="no kernel for the custom call"):
        module(*FOLDING.inputs_at("min"))


def test_names_and_attributes_stay_text():
    hostile = '"} : () -> ()\n\\\0 é hlo-export sha256 ' + "0" * 64 + " of 000000000000 bytes"
    attributes = {
        "name": hostile,
        'a" = 1, b': 1,
        "hlo_export.sizes": "n",
        "none": [],
        "flags": [True, False],
    }
    case = Case(lambda x: x.sin().cos(), ROWS)
    options = {
        "composites": {aten.sin: ("acme.sin", attributes)},
        "custom_calls": {aten.cos: ('x"(%0) @y', attributes)},
    }
    program = case.export(**options)
    assert program.bytecode() == program.bytecode()
    loaded = hlo_export.load(program.bytecode())
    for name in ("acme.sin", 'x"(%0) @y'):
        assert found(loaded, name)[0].attributes == found(program, name)[0].attributes
    with bare_xla.make_ir_context():
        bare_xla.ir.Module.parse(program.text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"composites": {aten.sin: "hlo_export.softmax"}}, "is reserved"),
        ({"composites": {aten.sin: "chlo.erf"}}, "is reserved"),
        ({"composites": {aten.sin: "add"}}, "a namespace, a dot and a name"),
        ({"composites": {aten.sin: 'a.b"'}}, "a namespace, a dot and a name"),
        ({"composites": {aten.sin: ("a.b", {"k": torch.ones(1)})}}, "attribute 'k'"),
        ({"composites": {aten.sin: ("a.b", {"": 1})}}, "printable"),
        ({"composites": {aten.sin: ("a.b", {"k": 2**64})}}, "attribute 'k'"),
        ({"composites": {nn.Module: ("a.b", lambda module: {"k": None})}}, "attribute 'k'"),
        ({"composites": {torch.sin: "a.b"}}, "composites= has the key"),
        ({"composites": [aten.sin]}, "takes a dict"),
        ({"custom_calls": {aten.sin: "shape_assertion"}}, "is reserved"),
        ({"custom_calls": [nn.Linear]}, "needs a target"),
        ({"custom_calls": "acme"}, "takes a list"),
        ({"composites": {aten.sin: "a.b"}, "custom_calls": [aten.sin]}, "in both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ExportError, match=message):
        Case(torch.sin, ROWS).export(**options)


def test_a_request_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="nothing became 'acme.linear'"):
        Case(torch.sin, ROWS).export(composites={nn.Linear: "acme.linear", aten.sin: "acme.sin"})


def test_bad_marks():
    def marked(name, attributes):
        return Case(lambda x: StableHLOCompositeBuilder(name, attributes(x)).mark_outputs(x.sin()), ROWS)

    with pytest.raises(ExportError, match="is reserved"):
        marked("hlo_export.gelu", lambda x: {}).export()
    with pytest.raises(ExportError, match="is no fixed int"):
        marked("acme.op", lambda x: {"rows": x.shape[0]}).export()
    with pytest.raises(ExportError, match="pass the module itself"):
        export_to_stablehlo(torch.export.export(nn.ReLU(), (torch.ones(1),)), composites={nn.ReLU: "a.b"})
