"""On no target does an op of LiteRT's own write over a tensor that is still needed."""

import pytest
import torch
from torch.export import Dim

from hlo_export import to_tflite
from tests.harness import Case, assert_matches, bare_litert, check, f32, i32
from tests.harness.gpu import needs_gpu, on_gpu

ROWS = [6, Dim("rows", min=2, max=9)]


def reshaped_twice(x):
    shared = x * 9 + 1
    return (7 - shared.view(2, -1)).flip(0), shared.view(-1, 2).flip(0)


def flattened_and_reduced(x):
    shared = (x.abs() + x) * x
    return (shared.flatten() * 3).flip(0), shared.amax(0)


def as_halves_and_pairs(x):
    shared = (x + x.relu()) * x
    return (shared.view(2, -1) * torch.linspace(-2, 1, 12)).relu() * 0.5 + 1, shared.view(-1, 2) + 1


@pytest.mark.parametrize("rows", ROWS)
def test_the_products_of_a_scatter(rows):
    def products(x):
        return x.scatter_reduce(1, x.argsort(1)[:, :2] // 2, x[:, 2:], "prod")

    check(Case(products, f32(rows, 4)), "tflite")


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("function", [reshaped_twice, flattened_and_reduced])
@pytest.mark.parametrize("target", ["cpu", "gpu", "web"])
def test_integers_which_xnnpack_leaves_to_litert(target, function, rows):
    case = Case(function, i32(rows, 4))
    file, (x,) = to_tflite(case.export(), target=target), case.inputs_at("max")
    assert_matches(file(x), function(x))


@needs_gpu
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("function", [reshaped_twice, flattened_and_reduced])
@pytest.mark.parametrize("tensor", [i32, f32], ids=["int32", "float32"])
def test_the_gpu_still_takes_the_whole_file(tensor, function, rows):
    case = Case(function, tensor(rows, 4))
    file, (x,) = on_gpu(case.export()), case.inputs_at("max")
    assert_matches(file(x), function(x))


@pytest.mark.parametrize(
    "options",
    [
        {"target": "gpu"},
        {"target": "cpu", "quantize": "int8"},
        {"target": "integer", "quantize": "int8"},
        {"target": "integer", "quantize": "int16"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_floats_and_levels_without_xnnpack(options, tmp_path):
    case = Case(as_halves_and_pairs, f32(6, 4))
    (x,) = case.inputs_at("example")
    file = to_tflite(case.export(), samples=[x] if "quantize" in options else None, **options)
    file.save(path := tmp_path / "model.tflite")
    file.use_interpreter(lambda: bare_litert.without_xnnpack(path))
    assert_matches(file(x), as_halves_and_pairs(x), atol=0.3)
    assert options["target"] == "cpu" or "SHAPE" not in file.report().ops
