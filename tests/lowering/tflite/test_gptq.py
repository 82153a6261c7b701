"""GPTQ's rounding of one matrix."""

import numpy as np
import pytest

from lowering.tflite.quant import gptq


@pytest.mark.parametrize("block", [0, 32])
def test_the_levels_are_those_of_the_papers_update(block):
    """It is written here with the inverse Hessian, and without panels."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((9, 288), np.float32)
    inputs = random.standard_normal((700, 20), np.float32) @ random.standard_normal((20, 288), np.float32)
    levels, scales = gptq.rounded(weight, np.split(inputs, 2), block)
    scales = scales.repeat(block or 288, 1)
    hessian = gptq._hessian([inputs], 288).astype(np.float64)
    inverse, remaining = np.linalg.inv(hessian), weight.astype(np.float64)
    for j in np.argsort(-hessian.diagonal()):
        np.testing.assert_allclose(
            levels[:, j], (remaining[:, j] / scales[:, j]).clip(-8 if block else -7, 7), atol=0.501
        )
        remaining -= np.outer(remaining[:, j] - levels[:, j] * scales[:, j], inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[j], inverse[j] / inverse[j, j])


@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
def test_inputs_of_any_size_and_of_rank_one(size):
    weight = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    levels, scales = gptq.rounded(weight, [np.full((9000, 64), size, np.float32)], 0)
    assert np.abs((levels * scales - weight).sum(1)).max() < scales.max()


@pytest.mark.parametrize("inputs", [[], [np.zeros((3, 4), np.float32)], [np.full((3, 4), 1e30, np.float32)]])
def test_inputs_that_tell_nothing(inputs):
    assert gptq.rounded(np.ones((2, 4), np.float32), inputs, 0) is None


def test_inputs_that_the_samples_leave_almost_idle_keep_their_weights():
    """After a GELU most are so, and other calls may wake them."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((50, 128), np.float32)
    inputs = random.standard_normal((4000, 8), np.float32) @ random.standard_normal((8, 128), np.float32)
    inputs[:, 32:] *= 0.01
    levels, scales = gptq.rounded(weight, [inputs], 0)
    assert np.linalg.norm((levels * scales - weight)[:, 32:]) < 0.14 * np.linalg.norm(weight[:, 32:])
