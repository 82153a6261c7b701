"""Files without floats, and integer inputs and outputs on the other targets."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from hlo_export import ExportError, InputError, LoweringError, TFLiteModel, export_to_stablehlo, to_tflite
from tests.harness import SEQ, Case, Function, check, f32, u8
from tests.harness.gpu import needs_gpu
from tests.harness.integer_cases import AFTER_A_CONVOLUTION, images, model_of, relative_error

MEAN, STD = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.25, 0.3]])[..., None, None]


def bare(model):
    return Interpreter(model_content=model.file.contents()[:])


def integer_only(model, samples, **options):
    program = export_to_stablehlo(model, samples[0] if isinstance(samples[0], tuple) else (samples[0],))
    edge = to_tflite(program, target="integer", quantize="int8", samples=samples, **options)
    assert all(np.dtype(each["dtype"]).kind != "f" for each in bare(edge).get_tensor_details())
    return edge


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_no_tensor_is_float(name):
    model, samples = model_of(name), images(4)
    assert relative_error(integer_only(model, samples)(samples[0]), model(samples[0])) < 0.06


def test_the_file_has_its_scales_and_a_loaded_one_takes_floats(tmp_path):
    model, (x, *samples) = model_of("head"), images(9)
    integer_only(model, samples).save(path := tmp_path / "model.tflite")
    edge, interpreter = TFLiteModel.load(path), Interpreter(str(path))
    ((scale, zero),) = (each["quantization"] for each in interpreter.get_input_details())
    levels = (x / scale + zero).round().clamp(-128, 127).to(torch.int8)
    (found,) = interpreter.get_signature_runner()(input=levels.numpy()).values()
    scale, zero = interpreter.get_output_details()[0]["quantization"]
    assert edge.signature.inputs[0].dtype == torch.float32 and found.dtype == np.int8
    for given in (x, levels):
        torch.testing.assert_close(edge(given), (torch.tensor(found).float() - zero) * scale)
    with pytest.raises(InputError, match="NaN"):
        edge(x * torch.nan)


def test_a_saved_file_with_scales_still_opens():
    edge, x = (
        TFLiteModel.load(Path(__file__).parents[2] / "fixtures/scales-v2.tflite"),
        torch.tensor([-1, 0.5, 1]),
    )
    torch.testing.assert_close(edge(x), 2 * x + 1, atol=0.02, rtol=0)


def test_state_and_masks():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(64, 16)
            self.register_buffer("memory", torch.zeros(1, 6, 16))

        def forward(self, ids, mask):
            x = self.table(ids) / 2 + self.memory
            self.memory = x / 2
            return F.scaled_dot_product_attention(x, x, x, mask)

    def call(length):
        return torch.randint(64, (1, 6)), (torch.arange(6) < length)[None, None]

    edge = integer_only(model := Attending().eval().requires_grad_(False), [call(6) for _ in range(32)])
    for inputs in map(call, (6, 2, 4)):
        assert relative_error(edge(*inputs), model(*inputs)) < 0.1
    assert relative_error(edge.state["memory"], model.memory) < 0.05
    with pytest.raises(InputError, match="index"):
        edge(torch.full((1, 6), -1), inputs[1])


def test_what_cannot_be_integer_is_named():
    with pytest.raises(LoweringError, match=r"(?s)aten.sin.*SIN.*test_integer.py.*fix: "):
        integer_only(Function(lambda x: x.sin() + 1).eval(), images(2))
    program = Case(lambda x: x / len(x), f32(SEQ)).export()
    with pytest.raises(LoweringError, match=r"(?s)compute with sizes.*refine"):
        to_tflite(program, target="integer", quantize="int8", samples=[torch.randn(5)])


def camera(layer):
    return lambda x: layer((x.permute(0, 3, 1, 2) / 255 - MEAN) / STD)


def test_a_model_that_takes_bytes_stays_in_xnnpack():
    case = Case(camera(nn.Conv2d(3, 4, 3)), u8(1, SEQ, 8, 3, high=256))
    report = check(case, "tflite").report()
    assert report.partitions == 1 and not report.undelegated
    (x,) = case.inputs_at("max")
    edge = to_tflite(case.export().refine(x), target="integer", quantize="int8", samples=[x])
    assert relative_error(edge(x), case.module(x).detach()) < 0.05


@pytest.mark.parametrize("target", ["cpu", pytest.param("gpu", marks=needs_gpu)])
@pytest.mark.parametrize("white", [1, 255])
def test_pixels_keep_their_bytes(white, target):
    layer = nn.Conv2d(3, 4, 3).requires_grad_(False)
    case = Case(lambda x: layer((x / white - MEAN) / STD), f32(1, 3, SEQ, 8))
    dim, bright = (torch.randint(top, (1, 9, 8, 3), dtype=torch.uint8) for top in (200, 256))
    options = {"target": target, "accelerator": target, "channels_last": ["args_0"]}
    edge = to_tflite(case.export(), integer_io={"args_0": "uint8"}, samples=[dim / 255 * white], **options)
    assert bare(edge).get_input_details()[0]["dtype"] == np.uint8 and not edge.report().undelegated
    wanted = case.module(bright.permute(0, 3, 1, 2) / 255 * white)
    for given in (bright, bright / 255 * white):
        torch.testing.assert_close(edge(given), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("quantize", [None, "int8", "dynamic_int8"])
@pytest.mark.parametrize("dtype", [" UInt8", torch.int8, np.int16])
def test_all_ports_with_any_mode(dtype, quantize):
    model, (x,) = model_of("residual"), images(1)
    edge = to_tflite(export_to_stablehlo(model, (x,)), quantize=quantize, integer_io=dtype, samples=[x])
    ports = bare(edge).get_input_details() + bare(edge).get_output_details()
    assert all(np.dtype(each["dtype"]).kind in "iu" and each["quantization"][0] > 0 for each in ports)
    assert relative_error(edge(x), model(x)) < 0.05


def test_a_given_scale_needs_no_samples_and_a_port_may_pass_through():
    program = Case(lambda x: (x, x, x.mul_(2) + 1), f32(SEQ)).export()
    edge, x = to_tflite(program, integer_io=("int8", 0.5, 3)), torch.arange(5.0)
    assert [y.tolist() for y in edge(x)] == [[0, 2, 4, 6, 8]] * 2 + [[1, 3, 5, 7, 9]] and x[1] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integer_io": "uint8"}, "there is no scale for 'args_0'"),
        ({"integer_io": ("uint8", 1, -5)}, "zero point in its range"),
        ({"integer_io": "int4"}, "takes uint8, int8, int16"),
        ({"integer_io": {"image": "uint8"}}, "'image', which is not one of"),
        ({"target": "integer", "quantize": "dynamic_int8"}, "computes with floats"),
        ({"keep_float": "head"}, "needs quantize="),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ExportError, match=message):
        to_tflite(Case(torch.relu, f32(3)).export(), **options)


def test_int8_for_a_comparison_in_a_model_without_weights():
    case = Case(lambda x: (x * 2 + 1, x > 0.25, x.argmax(1)), f32(4, 6))
    (x,) = case.inputs_at("example")
    doubled, is_above, largest = to_tflite(case.export(), quantize="int8", samples=[x])(x)
    torch.testing.assert_close(doubled, x * 2 + 1, atol=0.1, rtol=0)
    assert torch.equal(is_above, x > 0.25) and torch.equal(largest, x.argmax(1))
