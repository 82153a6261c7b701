import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export import ExportError, InputError, LoweringError, ShapeError, TFLiteModel, to_tflite
from tests.harness import BATCH, SEQ, Case, check, f32, i64
from tests.harness.gpu import assert_matches_narrowed, check_on_gpu, needs_gpu, on_gpu

pytestmark = needs_gpu

SIDE = Dim("side", min=4, max=20)


def cnn():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 1, stride=2)
    return Case(nn.Sequential(*layers), f32(BATCH, 3, SIDE, SIDE))


def encoder(width=16):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
    return Case(nn.Sequential(nn.Embedding(50, width), layer), i64(BATCH, SEQ, low=0, high=50))


def test_a_cnn_is_resized_and_a_saved_one_loads(tmp_path):
    to_tflite((case := cnn()).export(), target="gpu").save(path := tmp_path / "cnn.tflite")
    report = check_on_gpu(
        case, TFLiteModel.load(path, accelerator="gpu"), ["max", "min", "untraced"]
    ).report()
    assert not report.buckets and not report.undelegated and "GPU partitions: 1" in str(report)


@pytest.mark.parametrize("accelerator", ["gpu", "cpu"])
def test_size_arithmetic_gets_buckets(accelerator):
    case = encoder()
    edge = to_tflite(case.export(), target="gpu", accelerator=accelerator, buckets={"seq": [8]}, verify=True)
    assert edge.report().buckets == ["serving_default_6x8", "serving_default_6x19"]
    check_on_gpu(case, edge, ["min", {"batch": 2, "seq": 8}, {"batch": 1, "seq": 9}, "max"])
    with pytest.raises(InputError, match="index"):
        edge(torch.full((1, 5), 50))
    with pytest.raises(ShapeError):
        edge(torch.zeros(1, 20, dtype=torch.int64))


@pytest.mark.sampled
@pytest.mark.parametrize("quantize", [None, "dynamic_int8", "float16"])
def test_buckets_share_their_weights(quantize):
    program = (case := encoder(256)).export()
    one, four = (on_gpu(program, buckets={"seq": n}, quantize=quantize) for n in ([19], [5, 9, 14]))
    assert four.report().bytes < 1.3 * one.report().bytes
    (ids,) = case.inputs_at("untraced")
    assert (four(ids) - case.module(ids)).norm() < 0.02 * case.module(ids).norm()


def test_int8_weights_keep_the_stride_of_a_1x1_convolution():
    (x,) = (case := cnn()).inputs_at("max")
    assert (on_gpu(case.export(), quantize="dynamic_int8")(x) - case.module(x)).norm() < 0.02 * case.module(
        x
    ).norm()


@pytest.mark.parametrize("mode", ["int8", "weight_only_int8", "weight_only_int4"])
def test_modes_that_the_gpu_gets_wrong_are_refused(mode):
    with pytest.raises(ExportError, match=f'(?s){mode} is not for the target "gpu".*dynamic_int8'):
        to_tflite(b"", target="gpu", quantize=mode, samples=[])


def test_a_recurrent_layer_is_unrolled():
    case = Case(nn.LSTM(3, 4), f32(Dim("steps", min=1, max=5), 2, 3))
    assert "WHILE" not in check_on_gpu(case, on_gpu(case.export())).report().ops


@pytest.mark.parametrize("length", [3, 4, 9])
def test_an_infinite_mask_does_not_reach_the_results(length):
    def masked(x):
        hidden = x.masked_fill((torch.arange(length) % 4 == 0) | (torch.arange(length) > 5), -torch.inf)
        pooled = F.max_pool1d(x, 3, padding=1, return_indices=True)
        return (
            hidden.amax(-1),
            (-hidden).amin(-1),
            hidden.argmax(-1),
            hidden.softmax(-1),
            hidden.mT.amax(1),
            pooled,
        )

    case = Case(masked, f32(2, 2, length))
    check_on_gpu(case, on_gpu(case.export()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x / torch.tensor([0.2, 0.3, 0.4]),
        torch.rsqrt,
        lambda x: (x - 0.25).sqrt(),
        lambda x: x.where(x > 0.2, -torch.inf),
    ],
)
def test_spare_lanes_do_not_reach_ops_that_mix_channels(spoil):
    kernel = torch.randn(4, 3, 3, 3)

    def mixed(x):
        x = spoil(x)
        return F.conv2d(x.permute(0, 3, 1, 2), kernel), x @ kernel[0, 0], x @ x.mT, x.sum(-1), x.prod(-1)

    case = Case(mixed, f32(1, 4, 5, 3, low=0.5))
    check_on_gpu(case, on_gpu(case.export()))


def test_nan_and_the_logarithm_of_zero_serve_as_masks():
    def masked(x):
        return x.where(x > 0, torch.nan).nanmedian(1).values, (x + (x > 0).float().log()).exp() * 1e30

    case = Case(masked, torch.tensor([[3.0, -1, 1, 2], [-5, 4, -2, -3]]))
    check_on_gpu(case, on_gpu(case.export()))


def test_state_and_mutated_inputs():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mean(0)
            return x.mul_(2) + self.total

    case = Case(Running(), f32(SEQ, 3), rtol=1e-3, atol=1e-3)
    assert check(case, "gpu").state


def test_a_refusal_names_the_op_and_the_line():
    program = Case(lambda x: x ^ 5, i64(SEQ)).export()
    with pytest.raises(LoweringError, match=r"(?s)xor.*test_gpu.py.*target=\"cpu\""):
        to_tflite(program, target="gpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accelerator": "gpu"}, 'convert with target="gpu"'),
        ({"buckets": {"seq": [8]}}, "needs none"),
        ({"target": "gpu", "buckets": {"length": [8]}}, "no Dim named 'length'"),
        ({"target": "npu"}, "target must be one of"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ExportError, match=message):
        to_tflite(Case(lambda x: x.cumsum(0), f32(SEQ)).export(), **options)


def test_without_a_driver_there_is_no_fallback(tmp_path):
    to_tflite(Case(F.relu, f32(3)).export(), target="gpu").save(path := tmp_path / "relu.tflite")
    code = "import os, sys, hlo_export; os.environ['VK_ICD_FILENAMES'] = os.devnull\n"
    code += "hlo_export.TFLiteModel.load(sys.argv[1], accelerator='gpu')"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.returncode == 1 and "LiteRT cannot run" in done.stderr and "driver" in done.stderr


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_windows(seed):
    torch.manual_seed(seed)
    layers = []
    for kind, size, stride, margin in torch.randint(0, 6, (3, 4)).tolist():
        window = size % 3 + 1, stride % 2 + 1, (size % 3 + 1) // 2
        layers.append(nn.ZeroPad2d((margin % 2, margin % 3, 0, margin // 3)))
        layers.append([nn.Conv2d(4, 4, *window), nn.MaxPool2d(*window), nn.AvgPool2d(*window)][kind % 3])
    case = Case(nn.Sequential(*layers), f32(2, 4, SIDE, SEQ))
    check_on_gpu(case, on_gpu(case.export()))


def test_a_saved_file_with_buckets_still_opens():
    edge = TFLiteModel.load(Path(__file__).parents[2] / "fixtures/buckets-v2.tflite", accelerator="gpu")
    ids = torch.tensor([3, 0, 2, 2, 1])
    assert_matches_narrowed(edge(ids), torch.arange(4.0)[ids].cumsum(0))
    with pytest.raises(InputError):
        edge(ids + 1)


@pytest.mark.parametrize("module", [nn.LSTM(3, 4), nn.ConvTranspose1d(2, 2, 2, 2)])
def test_default_static_files_avoid_what_the_gpu_gets_wrong(module):
    from ai_edge_litert import compiled_model, options

    x = torch.randn(5, 2, 3)
    edge = to_tflite(hlo_export.export_to_stablehlo(module.eval(), (x,)))
    contents = edge.file.contents()[:]
    both = options.HardwareAccelerator.GPU | options.HardwareAccelerator.CPU
    settings = options.Options(both, gpu_options=options.GpuOptions(enforce_f32=True))
    model = compiled_model.CompiledModel.from_buffer(contents, options=settings)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(x.numpy())
    model.run_by_index(0, inputs, outputs)
    wanted = module(x)[0] if isinstance(module, nn.LSTM) else module(x)
    place = model.get_signature_by_index(0)["outputs"].index(edge.output_names[0])
    got = torch.tensor(outputs[place].read(wanted.numel(), x.numpy().dtype))
    assert torch.allclose(got, wanted.flatten(), atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("padding", [0, 1])
def test_a_max_pool_reaches_the_lowest_float(padding):
    case = Case(torch.nn.MaxPool2d(3, 2, padding), f32(1, 3, Dim("h", min=4, max=20), 7))
    file, (x,) = on_gpu(case.export()), case.inputs_at("untraced")
    assert not file.report().buckets
    for image in (x, x * 1e-6, x * 1e4 - 2e4, x * 1e9 - 1e10, torch.full_like(x, torch.finfo().min)):
        torch.testing.assert_close(file(image), case.module(image), rtol=0, atol=0)
