"""A resize of the shorter side and a centre crop, on frames of any size."""

import math

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch.export import Dim

import hlo_export
from tests.harness import Case, check, f32, u8

HEIGHT, WIDTH = Dim("h", min=16, max=4096), Dim("w", min=16, max=4096)
PLACES = [{"h": h, "w": w} for h, w in ((16, 16), (32, 45), (47, 32), (16, 4096), (4096, 17), (301, 200))]


def prepare(crop, **options):
    def fn(x):
        height, width = x.shape[2:]
        size = (32, int(32 * width / height)) if height <= width else (int(32 * height / width), 32)
        if size != (height, width):
            x = F.interpolate(x, size, **options)
        top, left = (round((side - crop) / 2) for side in size)
        return x[..., top : top + crop, left : left + crop]

    return fn


BYTES = u8(1, 3, HEIGHT, WIDTH, high=256)
CASES = {
    "bytes": Case(prepare(28, mode="bilinear", antialias=True), BYTES),
    "whole shorter side": Case(prepare(32, mode="bicubic", antialias=True), BYTES),
    "floats": Case(prepare(28, mode="bicubic", antialias=True), f32(1, 3, HEIGHT, WIDTH), atol=1e-3),
    "without antialiasing": Case(prepare(28, mode="bilinear"), f32(1, 3, HEIGHT, WIDTH), atol=1e-3),
    "nearest": Case(prepare(28, mode="nearest"), BYTES),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_result_has_a_fixed_size_and_no_tensor_is_far_larger_than_the_frame(case, tmp_path):
    program = case.export()
    assert all(isinstance(size, int) for size in program.signature.outputs[0].shape)
    assert not any(op.name == "if" for op in program.polymorphic.main.ops)
    hlo_export.to_tflite(program).save(tmp_path / "crop.tflite")
    for shape in ((1, 3, 16, 4096), (1, 3, 4096, 16), (1, 3, 480, 640)):
        interpreter = Interpreter(str(tmp_path / "crop.tflite"))
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
        interpreter.allocate_tensors()
        largest = max(math.prod(map(int, tensor["shape"])) for tensor in interpreter.get_tensor_details())
        assert largest <= 4 * math.prod(shape)


@pytest.mark.parametrize("target", ["tflite", pytest.param("polymorphic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case, target):
    check(case, target, PLACES)


def test_a_resize_that_is_also_returned_stays_whole():
    def both(x):
        x = F.interpolate(x, (9, 11), mode="bilinear", antialias=True)
        return x, x[..., 2:7, 3:8]

    check(Case(both, BYTES), "tflite", PLACES[:2])


def test_a_quotient_of_a_product_takes_no_memory():
    case = Case(lambda x: torch.zeros(x.shape[2] * x.shape[3] * 100 // (x.shape[3] + 7) % 50 + 1), BYTES)
    edge = check(case, "tflite", PLACES)
    assert "RANGE" not in edge.report().ops
