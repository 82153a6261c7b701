"""Models with quantise and dequantise ops of their own, spelt as `convert_pt2e` leaves them."""

import types

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import hlo_export
from hlo_export import ExportError, LoweringError, edge, to_tflite
from tests.harness import BATCH, SEQ, TARGETS, Case, bare_litert, check, f32, i8
from tests.harness.gpu import needs_gpu, on_gpu
from tests.harness.integer_cases import INT8, ops, relative_error, rounded


class Weight(nn.Module):
    def __init__(self, *shape, axis=0):
        super().__init__()
        self.axis = axis
        self.register_buffer("levels", torch.randint(-100, 100, shape, dtype=torch.int8))
        self.register_buffer("scales", (1 + torch.rand(shape[axis])) / (100 * self.levels[0].numel() ** 0.5))

    def forward(self):
        return ops.dequantize_per_channel(self.levels, self.scales, None, self.axis, *INT8)


class Net(nn.Module):
    def __init__(self, levels=INT8):
        super().__init__()
        self.first, self.second, self.head = Weight(48, 3, 3, 3), Weight(48, 48, 3, 3), Weight(5, 48)
        self.up, self.bias, self.levels = Weight(48, 48, 2, 2, axis=1), nn.Parameter(torch.rand(48)), levels

    def rounded(self, x, width):
        low, high, _ = self.levels
        return rounded(x, width / (high - low), (low + high + 1) // 2, self.levels)

    def forward(self, x):
        x = self.rounded(F.conv2d(self.rounded(x, 8), self.first(), self.bias, padding=1).relu(), 8)
        y = self.rounded(F.conv2d(x, self.second(), padding=1), 6)
        x = self.rounded(F.max_pool2d(self.rounded(x + y, 10), 2), 10)
        x = self.rounded(F.conv_transpose2d(x, self.up(), stride=2), 4)
        return self.rounded(F.linear(self.rounded(x.mean((2, 3)), 2), self.head()), 1.5)


def case_of(levels=INT8):
    return Case(Net(levels), f32(BATCH, 3, SEQ, 8), atol=0.04)


def details(model):
    return Interpreter(model_content=model.file.contents()[:]).get_tensor_details()


@pytest.mark.parametrize("target", TARGETS)
def test_the_ops_match_pytorch(target):
    scales, zeros = torch.tensor([0.1, 0.25, 0.03]), torch.tensor([3, -7, 0])

    def each(x, levels):
        per_channel = ops.quantize_per_channel(x, scales, zeros, 1, -100, 100, torch.int8)
        scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8)
        chosen = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
        by_token = x[:, :1].abs() / 50 + 0.01, x[:, :1] * 0
        return (
            ops.quantize_per_tensor(x, 0.02, 100, 0, 255, torch.uint8),
            ops.quantize_per_tensor(x, 1e-4, 0, -32768, 32767, torch.int16),
            ops.dequantize_per_channel(per_channel, scales, zeros, 1, -100, 100, torch.int8),
            ops.dequantize_per_tensor.tensor(chosen, scale, zero, *INT8),
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-6, torch.int8)[0].float(),
            ops.dequantize_per_token(
                ops.quantize_per_token(x, *by_token, *INT8), *by_token, *INT8, torch.float32
            ),
            ops.dequantize_per_tensor(levels, 0.5, -3, *INT8),
            ops.dequantize_per_tensor(levels, 0.25, 1, *INT8) + levels,
        )

    check(Case(each, f32(SEQ, 3), i8(SEQ, 3)), target)


def test_xla_runs_them_as_composites():
    assert {"hlo_export.quantize", "hlo_export.dequantize"} <= set(check(case_of()).text().split('"'))


@pytest.mark.parametrize("levels", [INT8, (0, 255, torch.uint8), (0, 127, torch.uint8)])
def test_they_fuse_into_int8_kernels_with_the_same_scales(levels):
    model = check(case := case_of(levels), "tflite")
    floats = [each for each in details(model) if each["dtype"].__name__ == "float32" and len(each["shape"])]
    assert len(floats) <= 3 and model.report().ops["DEQUANTIZE"] == 1
    assert model.file.size < 0.4 * sum(4 * x.numel() for x in case.module.buffers())
    scales = [torch.tensor(each["quantization_parameters"]["scales"]) for each in details(model)]
    for weight in (case.module.function.first, case.module.function.second, case.module.function.head):
        assert any(torch.equal(each, weight.scales) for each in scales)
    assert hlo_export.verify(model, case.module).ok


def test_the_target_integer_needs_no_samples_then():
    (x,) = (case := case_of()).inputs_at("example")
    model = to_tflite(case.export().refine(x), target="integer")
    assert all(each["dtype"].__name__ != "float32" for each in details(model))
    torch.testing.assert_close(model(x), case.module(x), atol=0.04, rtol=0)
    program = Case(lambda x: rounded(rounded(x, 0.1, 0) * x.shape[0] + 1, 0.1, 0), f32(3)).export()
    with pytest.raises(LoweringError, match=r"(?s)no scales for it.*samples="):
        to_tflite(program, target="integer")


@needs_gpu
def test_the_gpu_computes_them_in_floats():
    (x,) = (case := case_of()).inputs_at("example")
    torch.testing.assert_close(on_gpu(case.export().refine(x))(x), case.module(x), atol=0.04, rtol=0)


def test_a_range_for_each_call_becomes_a_dynamic_kernel():
    weight = Weight(32, 64)

    def layer(x):
        scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8)
        levels = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
        return F.linear(ops.dequantize_per_tensor.tensor(levels, scale, zero, *INT8), weight())

    model = check(Case(layer, f32(BATCH, SEQ, 64), atol=0.05), "tflite")
    assert model.report().ops.keys().isdisjoint({"DEQUANTIZE", "REDUCE_MAX", "ROUND"})


@pytest.mark.parametrize(
    ("spelling", "bits"),
    [
        (lambda q, s: q.float() * s[:, :1], 8),
        (lambda q, s: ((q.int() - 3).float().T / s[:, 0]).T, 8),
        (lambda q, s: (q.float().reshape(128, 4, 32) * s[..., None]).flatten(1), 8),
        (lambda q, s: q.float() * s[:, 0], 32),
        (lambda q, s: q.float() * s[:, :1] + s[:, 1:2], 32),
        (lambda q, s: q.float().square(), 32),
    ],
)
def test_weights_from_stored_integers_stay_small_and_exact(spelling, bits):
    levels, scales = torch.randint(-100, 100, (128, 128), dtype=torch.int8), torch.rand(128, 4) + 0.5
    model = check(
        Case(lambda x: F.linear(x, spelling(levels, scales)), f32(SEQ, 128), rtol=1e-4, atol=0.1), "tflite"
    )
    assert (model.file.size < 128 * 128 * 2) == (bits == 8)


@pytest.mark.parametrize("mode", ["dynamic_int8", "int8"])
def test_weights_at_the_lowest_level_are_right_on_every_kernel(mode, tmp_path):
    weight, x = Weight(32, 64), torch.randn(4, 64)
    weight.levels[:, ::2] = -128
    program = Case(lambda x: F.linear(x, weight()), f32(4, 64)).export()
    to_tflite(program, quantize=mode, samples=[x]).save(path := tmp_path / "model.tflite")
    interpreter = bare_litert.without_xnnpack(path)
    (stored,) = (each for each in interpreter.get_tensor_details() if each["shape"].tolist() == [32, 64])
    assert interpreter.get_tensor(stored["index"]).min() == -127
    for runtime in bare_litert.RUNTIMES.values():
        assert relative_error(*runtime(path)([x.numpy()]), F.linear(x, weight())) < 0.02


def test_a_product_of_int8_matrices_is_exact_past_the_precision_of_floats():
    weight = torch.randint(100, 128, (2500, 8), dtype=torch.int8)
    model = check(Case(lambda x: torch._int_mm(x, weight), i8(SEQ, 2500, low=100, high=128)), "tflite")
    assert model.report().ops["FULLY_CONNECTED"] == 3


def recipe(*names, **parts):
    mode, dtype, granularity = (types.SimpleNamespace(name=name) for name in names)
    layer = types.SimpleNamespace(mode=mode, weight_dtype=dtype, granularity=granularity)
    parts = {"embedding": None, "attention": None, "feedforward": None, **parts}
    return types.SimpleNamespace(generative_recipe=types.SimpleNamespace(default=layer, **parts))


def test_litert_torchs_quant_config():
    x, plain, pt2e = (
        torch.randn(1, 3, 8, 8),
        nn.Linear(8, 999).eval(),
        types.SimpleNamespace(pt2e_quantizer=1),
    )
    model = Net().eval().requires_grad_(False)
    assert relative_error(edge.convert(model, (x,), quant_config=pt2e)(x), model(x)) < 0.1
    halves = edge.convert(plain, (x,), quant_config=recipe("WEIGHT_ONLY", "FP16", "NONE"))
    assert len(halves.model_content()) < 0.7 * len(edge.convert(plain, (x,)).model_content())
    with pytest.raises(ExportError, match="did not come from convert_pt2e"):
        edge.convert(plain, (x,), quant_config=pt2e)
    with pytest.raises(ExportError, match="one recipe for all layers"):
        edge.convert(plain, (x,), quant_config=recipe("WEIGHT_ONLY", "FP16", "NONE", embedding=1))
