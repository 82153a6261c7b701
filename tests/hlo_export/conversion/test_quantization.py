"""Every mode shrinks the file, keeps it resizable and reports what it cost."""

import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from hlo_export import ExportError, TFLiteModel, export_to_stablehlo, to_tflite
from tests.harness import bare_litert
from tests.harness.integer_cases import AFTER_A_CONVOLUTION, images, model_of, relative_error
from tests.harness.models import BATCH, IMAGE_AXES, conv_net, decoder, export, image, text

# The bytes for each float32 weight, and the relative error that this many bits allow.
MODES = {
    "dynamic_int8": (1, 0.03),
    "dynamic_int4": (1, 0.2),  # convolutions keep 8 bits
    "weight_only_int8": (1, 0.02),
    "weight_only_int4": (0.5, 0.3),
    "int8": (1, 0.1),
    "int16": (1, 0.03),
    "float16": (2, 0.001),
}
SAMPLES = {
    "conv net": (conv_net, [image(2, side, 20) for side in (8, 16, 33)], image(3, 9, 31)),
    "decoder": (decoder, [text(4, tokens) for tokens in (5, 20, 40)], text(3, 11)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sample", SAMPLES)
def test_is_small_close_and_resizable(sample, mode, tmp_path):
    (exported, samples, inputs), (width, tolerance) = SAMPLES[sample], MODES[mode]
    model, program = exported()
    edge = to_tflite(program, quantize=mode, samples=samples)
    report = edge.report()
    assert report.quantization.mode == mode and 0 < report.quantization.error < tolerance
    saving = sum(p.numel() for p in model.parameters() if p.dim() > 1) * (4 - width)
    assert report.quantization.float_bytes - report.bytes > 0.7 * saving
    edge.save(path := tmp_path / "model.tflite")
    loaded = TFLiteModel.load(path)
    assert loaded.report().quantization.mode == mode
    runs = [bare_litert.RUNTIMES[name](path)([x.numpy() for x in inputs]) for name in bare_litert.RUNTIMES]
    for outputs in (tree_leaves(loaded(*inputs)), *runs):
        for actual, expected in zip(outputs, tree_leaves(model(*inputs)), strict=True):
            assert (torch.as_tensor(actual) - expected).norm() < tolerance * expected.norm()


def test_the_error_is_measured_on_the_example_and_versions_follow(tmp_path):
    edge = to_tflite(conv_net()[1], quantize="Dynamic-INT8")
    assert "dynamic_int8" in str(edge.report()) and "relative error 0.0" in str(edge.report())
    assert "on the export's example" in str(edge.report())
    edge.save(path := tmp_path / "model.tflite")
    assert {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 12}.items() <= bare_litert.versions(
        path
    ).items()


@pytest.mark.parametrize("mode", ["dynamic_int8", "weight_only_int4", "float16"])
def test_a_model_that_would_stay_float_is_an_error(mode):
    with pytest.raises(ExportError, match="would stay float"):
        to_tflite(export(torch.sin, torch.ones(2), {0: BATCH}), quantize=mode)


def test_calibration_leaves_a_mask_working_even_if_no_sample_masks_anything():
    program = decoder()[1]
    samples = [(ids, torch.ones_like(mask)) for ids, mask in (text(4, 9), text(4, 40))]
    edge, (ids, mask) = to_tflite(program, quantize="int8", samples=samples), text(2, 3)
    other = torch.cat([ids[:, :-1], (ids[:, -1:] + 1) % 600], 1)
    assert torch.equal(edge(ids, mask)[:, :-1], edge(other, mask)[:, :-1])


def test_a_loop_gets_int8_weights():
    lstm, x = torch.nn.LSTM(64, 64).requires_grad_(False), torch.randn(4, 2, 64)
    edge = to_tflite(export(lstm, x[:2], {0: BATCH}), quantize="int8", samples=[x])
    assert edge.report().bytes < edge.report().quantization.float_bytes / 2
    assert (edge(x)[0] - lstm(x)[0]).norm() < 0.05 * lstm(x)[0].norm()


def test_the_kernel_of_a_resize_is_not_quantised():
    def fn(x):
        return torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")

    with pytest.raises(ExportError, match="would stay float"):
        to_tflite(export(fn, *image(), IMAGE_AXES), quantize="weight_only_int4")


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_each_integer_kernel_as_the_size_grows_and_shrinks(name):
    model, samples, side = (
        model_of(name),
        images(1, 6) + images(1, 16) + images(1, 10),
        2 * Dim("half", min=3, max=8),
    )
    program = export_to_stablehlo(model, (samples[0],), dynamic_shapes=({2: side, 3: side},))
    for mode, tolerance in (("int8", 0.04), ("int16", 0.015)):
        # What follows the last layer is on integers only if the output is.
        edge = to_tflite(program, quantize=mode, samples=samples, integer_io={"output": mode})
        for x in samples:
            assert relative_error(edge(x), model(x)) < tolerance


def test_a_concatenation_along_a_dynamic_axis():
    layers = nn.ModuleList(nn.Linear(8, 8).requires_grad_(False) for _ in range(3))

    def joined(x):
        return layers[2](torch.cat([layers[0](x), layers[1](x)]))

    edge = to_tflite(
        export(joined, torch.randn(2, 8), {0: BATCH}), quantize="int8", samples=[3 * torch.randn(4, 8)]
    )
    assert edge.report().ops["QUANTIZE"] == 1
    for x in (torch.rand(rows, 8) for rows in (1, 4, 2)):
        assert relative_error(edge(x), joined(x)) < 0.06


@pytest.mark.parametrize("source", ["bytecode", "zeros"])
def test_without_real_inputs_no_error_is_claimed(source):
    program = export_to_stablehlo(nn.Linear(64, 4).eval(), (torch.zeros(2, 64),))
    with warnings.catch_warnings(action="error"):
        report = to_tflite(
            program.bytecode() if source == "bytecode" else program, quantize="dynamic_int8"
        ).report()
    assert report.quantization.error is None and "error not measured" in str(report)


class Outliers(nn.Module):
    """One channel of `loud` is 200 times the others, and `last` ignores it."""

    def __init__(self):
        super().__init__()
        self.first, self.loud, self.last = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.requires_grad_(False)
        self.loud.weight[0] *= 200
        self.last.weight[:, 0] = 0

    def forward(self, x):
        return self.last(self.loud(self.first(x).relu()))


def test_sensitive_layers_are_found_and_listed():
    model, samples = Outliers().eval(), list(torch.randn(8, 16, 32))
    edge = to_tflite(export_to_stablehlo(model, (samples[0],)), quantize="int8", samples=samples)
    spared = {layer.name: layer.mode for layer in edge.report().quantization.spared}
    assert spared == {"loud": "dynamic_int8", "last": "float"} and "kept in float: last (" in str(
        edge.report()
    )
    assert relative_error(edge(x := torch.randn(16, 32)), model(x)) < 0.05


@pytest.mark.parametrize("mode", ["int8", "dynamic_int4", "float16"])
def test_layers_are_kept_in_float_by_name(mode):
    model = nn.Sequential(
        nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 96)), nn.Linear(96, 96)
    ).eval()
    program, options = (
        export_to_stablehlo(model, (x := torch.randn(4, 96),)),
        {"quantize": mode, "samples": [x]},
    )
    sizes = [
        to_tflite(program, keep_float=names, **options).file.size
        for names in ([], "0.2", ["0"], ["*.0", "1"])
    ]
    assert sizes[0] + 18_000 < sizes[1] < sizes[2] - 18_000 and abs(sizes[2] - sizes[3]) < 3000
    with pytest.raises(ExportError, match=r"'head', which names no layer; the layers are 0\.0, 0\.2, 1"):
        to_tflite(program, keep_float=["head"], **options)


def test_int4_blocks_are_stored_once_for_all_signatures():
    model = nn.Sequential(nn.Embedding(512, 128), nn.Linear(128, 512, bias=False)).eval()
    model[1].weight = model[0].weight
    program = export_to_stablehlo(model, (ids := torch.arange(4),), dynamic_shapes=({0: BATCH},))
    both = {"prefill": program, "decode": program.refine(ids[:1])}
    small, large = (to_tflite(both, quantize=mode) for mode in ("dynamic_int4", "dynamic_int8"))
    assert small.file.size < 0.65 * large.file.size < 0.65 * 1.6 * 512 * 128
    assert "FULLY_CONNECTED" not in small.report().undelegated
    assert relative_error(small["decode"](ids[3:]), model(ids[3:]).detach()) < 0.15


@pytest.mark.parametrize("mode", ["dynamic_int8", "dynamic_int4", "weight_only_int8"])
def test_a_stack_of_weights_is_right_with_and_without_xnnpack(mode, tmp_path):
    experts = torch.randn(3, 64, 32) * torch.logspace(-1, 0, 32)
    edge = to_tflite(export(lambda x: x @ experts, x := torch.randn(3, 2, 64), {1: BATCH}), quantize=mode)
    edge.save(path := tmp_path / "model.tflite")
    for runtime in bare_litert.RUNTIMES.values():
        assert relative_error(*runtime(path)([x.numpy()]), x @ experts) < 0.03


def test_dead_channels_keep_their_bias():
    model = nn.Conv2d(3, 4, 1).eval().requires_grad_(False)
    model.weight[0], model.weight[1], samples = 0, 1e-12, images(4)
    edge = to_tflite(export_to_stablehlo(model, (samples[0],)), quantize="int8", samples=samples)
    torch.testing.assert_close(edge(samples[0]), model(samples[0]), atol=0.05, rtol=0)
