"""Interpolation and grid sampling."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.harness import Case, check, f32, u8
from tests.harness.tables import COLUMNS, HEIGHT, ROWS, WIDTH, table

IMAGE = f32(2, 2, HEIGHT, WIDTH)
FILTERS = ["bilinear", "bicubic"] + ["lanczos"] * hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")


def resized(**options):
    def fn(x):
        targets = [
            {"size": (5, 9)},
            {"scale_factor": 2},
            {"scale_factor": (0.6, 1.125)},
            {"size": x.shape[:1:-1]},
        ]
        return [F.interpolate(x, **target, **options) for target in targets]

    return Case(fn, IMAGE)


def sampled(mode, *paddings):
    def fn(x, grid):
        return [
            F.grid_sample(x, grid, mode, padding, align_corners=padding == "border") for padding in paddings
        ]

    return Case(fn, IMAGE, f32(2, ROWS, 3, 2))


CASES = {
    **{mode: resized(mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")},
    "bilinear-aligned": resized(mode="bilinear", align_corners=True),
    "antialiased": Case(
        lambda x: [F.interpolate(x, (3, 7), mode=mode, antialias=True) for mode in FILTERS],
        IMAGE,
    ),
    "linear": Case(lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"), f32(ROWS, 2, COLUMNS)),
    "trilinear": Case(lambda x: F.interpolate(x, (3, 1, 5), mode="trilinear"), f32(1, 2, ROWS, 3, COLUMNS)),
    "grid-bilinear": sampled("bilinear", "zeros", "border"),
    "grid-nearest": sampled("nearest", "zeros", "reflection"),
    "grid-bicubic": sampled("bicubic", "zeros"),
    "grid-of-a-volume": Case(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        f32(1, 2, 3, HEIGHT, 4),
        f32(1, ROWS, 2, 2, 3),
    ),
    "affine-grid": Case(
        lambda x, theta: F.affine_grid(theta, x.shape, align_corners=False), IMAGE, f32(2, 2, 3)
    ),
    "fractional-pool": Case(
        lambda x, u: F.fractional_max_pool2d(x, 2, (3, 2), return_indices=True, _random_samples=u.sigmoid()),
        IMAGE,
        f32(2, 2, 2),
    ),
}

test_matches_eager = table(CASES)


def test_no_size_is_rounded_differently_from_eager():
    """90 * 0.7 is just below 63 in floats."""
    case = Case(lambda x: F.interpolate(x, scale_factor=0.7), f32(1, 1, Dim("n", min=2, max=100)))
    check(case, places=[{"n": 90}, {"n": 91}, {"n": 10}])


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_grid_far_outside_or_not_finite(mode):
    x, grid = torch.randn(1, 2, 4, 5), torch.zeros(1, 1, 7, 2)
    grid[..., 0] = torch.tensor([1, -1, 1.3, 1e20, torch.inf, -torch.inf, torch.nan])
    case = Case(lambda x, grid: F.grid_sample(x, grid, mode, align_corners=True), x, grid)
    for target in ("polymorphic", "tflite"):
        check(case, target)


# Bytes, which PyTorch blends in fixed point

FRAME = u8(1, 3, Dim("h", min=1, max=600), Dim("w", min=1, max=600), high=256)
SIDES = [{"h": h, "w": w} for h, w in ((1, 1), (12, 17), (5, 600), (33, 34), (577, 129))]


@pytest.mark.parametrize("target", ["tflite", pytest.param("polymorphic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_to_the_last_bit(mode, antialias, align_corners, target):
    options = {"mode": mode, "antialias": antialias, "align_corners": align_corners}
    check(Case(lambda x: F.interpolate(x, (12, 21), **options), FRAME), target, SIDES)


def test_bytes_are_resized_by_a_scale_factor():
    def shrink(x):
        return F.interpolate(x, scale_factor=(0.375, 1.25), mode="bicubic", antialias=True)

    check(Case(shrink, u8(1, 3, Dim("h", min=3, max=50), Dim("w", min=3, max=50), high=256)), "tflite")


def test_bytes_are_resized_among_padding():
    frame = u8(1, 3, Dim("h", min=2, max=30), Dim("w", min=2, max=30), high=256)
    check(Case(lambda x: F.interpolate(x, (5, 4), mode="bicubic", antialias=True), frame), "padded")


def test_nan_reaches_only_the_pixels_that_blend_it():
    def with_nan(shape):
        x = torch.rand(shape)
        x[..., shape[2] // 2, shape[3] // 3] = torch.nan
        return x

    image = f32(1, 2, Dim("h", min=20, max=91), Dim("w", min=20, max=91), make=with_nan)
    check(Case(lambda x: F.interpolate(x, (17, 23), mode="bilinear", antialias=True), image), "tflite")
