"""Convolutions with fewer products give the same results, at every remainder of a tile and at each border."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from hlo_export import to_tflite
from lowering.tflite.convolutions import few_inputs, winograd
from tests.harness import Case, assert_matches, check, f32

BATCH, H, W = Dim("batch", min=1, max=3), Dim("h", min=3, max=300), Dim("w", min=3, max=300)
PLACES = [
    {"batch": 1 + h % 2, "h": h, "w": w} for h, w in ((3, 3), (4, 13), (17, 6), (6, 4), (9, 16), (3, 7))
]


def ops_of(model):
    return model.report().ops


@pytest.mark.parametrize("tile", [(2,), (4,), (2, 2), (4, 4)], ids=str)
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_each_tile_matches_eager(monkeypatch, tile, padding):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    layers = nn.Sequential(nn.Conv2d(5, 6, 3, padding=padding), nn.BatchNorm2d(6), nn.ReLU())
    layers[1].running_var.uniform_(0.5, 2)
    model = check(Case(layers, f32(BATCH, 5, H, W)), "tflite", PLACES)
    assert ops_of(model)["DEPTHWISE_CONV_2D"] >= 4


def wide(layer, size=64):
    return Case(layer, f32(1, layer.in_channels, size, size), atol=1e-4)


def test_a_wide_layer_is_tiled_unless_the_user_says_no():
    case = wide(nn.Conv2d(96, 96, 3, padding=1))
    assert ops_of(check(case, "tflite"))["CONV_2D"] > 1
    for options in ({"winograd": False}, {"quantize": "dynamic_int8"}, {"target": "gpu"}):
        assert ops_of(to_tflite(case.export(), **options))["CONV_2D"] == 1


def test_tiles_of_four_are_a_choice():
    program = wide(nn.Conv2d(96, 96, 3, padding=1), size=128).export()
    assert ops_of(to_tflite(program))["CONV_2D"] == 16
    assert ops_of(to_tflite(program, winograd=True))["CONV_2D"] == 36


def assert_keeps_to_windows(case, places):
    """A huge, infinite or NaN pixel changes no bit outside eager's windows, and zeros stay exact."""
    file, generator = check(case, "tflite", places), torch.Generator().manual_seed(0)
    for (x,) in map(case.inputs_at, places):
        marked = torch.rand(x.shape[0], 1, *x.shape[2:], generator=generator) < 0.03
        marked[..., -1] |= marked[..., 0]
        with torch.no_grad():
            is_apart = case.module(x.masked_fill(marked, math.nan)).isfinite()
            sparse = case.module(x * marked)
        for marker in (1e30, math.inf, -math.inf, math.nan):
            assert torch.equal(file(x.masked_fill(marked, marker))[is_apart], file(x)[is_apart])
        assert torch.equal(file(x.masked_fill(marked, math.nan)).isnan(), ~is_apart)
        assert not file(x * marked)[sparse == 0].any()
    return file


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_by_default_a_tiled_output_depends_on_its_own_window(padding):
    sides = Dim("h", min=40, max=300), Dim("w", min=40, max=300)
    case = Case(nn.Conv2d(128, 128, 3, padding=padding, bias=False), f32(BATCH, 128, *sides), atol=1e-4)
    file = assert_keeps_to_windows(case, [{"batch": 2, "h": 41, "w": 40}, {"batch": 1, "h": 40, "w": 43}])
    assert ops_of(file)["CONV_2D"] == 16


@pytest.mark.parametrize(
    ("outputs", "taps", "padding"), [(1, 3, 0), (3, 3, 1), (5, 3, 2), (3, 9, 4), (1, 4, 1), (2, (5, 3), 2)]
)
def test_a_layer_with_few_outputs_is_computed_by_rows(outputs, taps, padding):
    layers = nn.Sequential(nn.Conv2d(32, outputs, taps, padding=padding), nn.ReLU())
    assert ops_of(assert_keeps_to_windows(Case(layers[0], f32(BATCH, 32, H, W)), PLACES))["CONV_2D"] == 2
    check(Case(layers, f32(BATCH, 32, H, W)), "tflite", PLACES)


@pytest.fixture
def stacks(monkeypatch):
    """Whether each convolution had its rows stacked. Small images count too."""
    results, stack = [], few_inputs.with_stacked_rows

    def recorded(e, node):
        result = stack(e, node)
        if node.code == "CONV_2D":
            results.append(result is not None)
        return result

    monkeypatch.setattr(few_inputs, "_LEAST_SAVING", 1)
    monkeypatch.setattr(few_inputs, "with_stacked_rows", recorded)
    return results


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 6, 7, stride=2, padding=3),
        nn.Conv2d(1, 6, 3, padding=1),
        nn.Conv2d(2, 6, (6, 4), padding="same"),
        nn.Conv2d(2, 6, (5, 7), padding="same", dilation=(2, 3)),
        nn.Conv2d(4, 6, (5, 9), stride=(3, 1), padding=(4, 9), dilation=(2, 2)),
        nn.Conv2d(3, 6, 5, padding=2, padding_mode="reflect"),
        nn.Sequential(nn.ZeroPad2d((5, 0, 1, 4)), nn.Conv2d(3, 6, 7), nn.BatchNorm2d(6)),
    ],
)
def test_a_large_window_on_few_channels_has_its_rows_stacked(stacks, layer):
    channels = next(layer.parameters()).shape[1]
    assert_keeps_to_windows(Case(layer, f32(BATCH, channels, H, W)), PLACES)
    assert set(stacks) == {True}


@pytest.mark.parametrize(
    "shape", [(2, 3, 20, 31), (BATCH, 3, 9, 9), (1, 3, Dim("h", min=1, max=40), 1)], ids=str
)
def test_stacked_rows_at_fixed_and_tiny_sizes(stacks, shape):
    check(Case(nn.Sequential(nn.Conv2d(3, 6, 7, stride=2, padding=3), nn.ReLU()), f32(*shape)), "tflite")
    assert set(stacks) == {True}


@pytest.mark.parametrize(
    ("layer", "options", "gathers"),
    [
        (nn.Conv2d(3, 8, 7, stride=2), {}, 1),
        (nn.Conv2d(3, 8, 7, stride=2), {"winograd": False}, 0),
        (nn.Conv2d(3, 8, 3, stride=2), {}, 0),
        (nn.Conv2d(3, 8, 16, stride=16), {}, 0),
        (nn.Conv2d(8, 8, 7), {}, 0),
    ],
)
def test_rows_are_stacked_only_where_that_saves_memory(layer, options, gathers):
    assert ops_of(to_tflite(wide(layer, size=224).export(), **options)).get("GATHER", 0) == gathers


def test_a_causal_kernel_ignores_what_it_masks():
    layer = nn.Conv2d(96, 96, 3, padding=1).requires_grad_(False)
    layer.weight[:, :, 2] = 0
    file, x = check(wide(layer), "tflite"), torch.randn(1, 96, 64, 64)
    changed = x.index_fill(2, torch.arange(31, 64), 1e6)
    assert torch.equal(file(changed)[:, :, :31], file(x)[:, :, :31])


@pytest.mark.parametrize(
    ("mode", "factor"), [("nearest", 2), ("nearest", 3), ("nearest", 4), ("bilinear", 2)]
)
def test_an_output_of_an_enlarged_image_depends_on_its_own_window(mode, factor):
    layers = nn.Sequential(nn.Upsample(scale_factor=factor, mode=mode), nn.Conv2d(3, 4, 3, 1, 1, bias=False))
    assert_keeps_to_windows(Case(layers, f32(BATCH, 3, H, W)), PLACES)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Conv2d(3, 3, size, padding=3, groups=3) for size in (1, (2, 1), (1, 5), (2, 3), 4, (7, 1), 6)),
        nn.Conv2d(3, 3, (1, 2), stride=2, groups=3),
        nn.Conv2d(3, 3, (3, 5), stride=(2, 3), padding=(1, 4), dilation=(1, 2), groups=3),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 3, 15, padding=7, groups=3)),
        nn.ConvTranspose2d(3, 3, (1, 2), groups=3),
        nn.ConvTranspose2d(3, 3, 3, stride=2, groups=3),
    ],
)
def test_a_depthwise_output_depends_on_its_own_window(layer):
    assert_keeps_to_windows(Case(layer, f32(BATCH, 3, H, W)), PLACES)


@pytest.mark.parametrize("groups", [1, 2])
def test_computed_weights_keep_infinity(groups):
    def correlate(x, weight):
        return F.conv2d(x, weight, groups=groups)

    case = Case(correlate, f32(1, 2, H, W), f32(2, 2 // groups, 2, 2))
    x, weight = case.inputs_at("untraced")
    x[0, 0, 1, 1] = math.inf
    assert_matches(check(case, "tflite", PLACES)(x, weight), correlate(x, weight))


@pytest.mark.parametrize(
    "case",
    [
        wide(nn.Conv2d(8, 8, 3)),
        wide(nn.Conv2d(256, 256, 3), size=5),
        wide(nn.Conv2d(96, 96, 3, groups=2)),
        wide(nn.Conv2d(96, 96, 3, dilation=2)),
    ],
)
def test_other_layers_stay_whole(case):
    assert ops_of(check(case, "tflite"))["CONV_2D"] == 1


def test_counting_a_mask_stays_exact():
    ones = torch.ones(96, 96, 3, 3)
    check(Case(lambda x: F.conv2d((x > 3).float(), ones), f32(1, 96, 64, 64), atol=0), "tflite")


class Up(nn.Module):
    def __init__(self, mode, factor, joins, taps=3, outputs=4):
        super().__init__()
        self.mode, self.factor, self.joins = mode, factor, joins
        layer = nn.Conv2d(3 + 3 * joins, outputs, taps, padding="same")
        self.layers = nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, x):
        large = F.interpolate(x, scale_factor=self.factor, mode=self.mode)
        if self.joins:
            other = x.sin().repeat(1, 1, self.factor, self.factor)
            large = torch.cat([other, large], 1)
        return self.layers(large)


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize(
    ("mode", "factor"), [("nearest", 2), ("nearest-exact", 3), ("nearest", 4), ("bilinear", 2)]
)
def test_a_convolution_of_an_enlarged_image(mode, factor, joins):
    h, w = Dim("h", min=2, max=20), Dim("w", min=2, max=20)
    places = [{"batch": 2, "h": 2, "w": 2}, *PLACES]
    ops = ops_of(check(Case(Up(mode, factor, joins), f32(BATCH, 3, h, w)), "tflite", places))
    assert not ops.keys() & {"DEPTHWISE_CONV_2D", "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"}


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("factor", [2, 3, 4])
def test_a_pointwise_convolution_comes_before_a_nearest_enlargement(factor, joins):
    h, w = Dim("h", min=1, max=20), Dim("w", min=1, max=20)
    case = Case(Up("nearest", factor, joins, taps=1, outputs=2), f32(BATCH, 3, h, w))
    ops = ops_of(assert_keeps_to_windows(case, [{"batch": 2, "h": 1, "w": 1}, *PLACES]))
    assert ops["CONV_2D"] == 1 + joins
    assert "RESIZE_NEAREST_NEIGHBOR" not in ops


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_image_of_one_pixel_or_of_a_fixed_size(mode):
    h = Dim("h", min=1, max=9)
    check(Case(Up(mode, 2, False), f32(1, 3, h, 4)), "tflite")
    check(Case(Up(mode, 2, False), f32(2, 3, 5, 4)), "tflite")


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_enlarged_image_with_int8_weights(mode):
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode=mode), nn.Conv2d(24, 16, 3, padding=1))
    case = Case(model, f32(BATCH, 24, Dim("h", min=2, max=20), 5))
    file = to_tflite(case.export(), quantize="dynamic_int8")
    assert "DEPTHWISE_CONV_2D" not in ops_of(file)
    for x in (torch.randn(1, 24, 2, 5), torch.randn(2, 24, 20, 5)):
        torch.testing.assert_close(file(x), model(x), atol=0.05, rtol=0)
