"""Attention in pieces. The tests make the blocks small, so that short inputs have several."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.export import Dim

import hlo_export
from lowering.passes.attention import pieces
from shape_inference import evaluate

LENGTH, KEYS = Dim("length", min=1, max=40), Dim("keys", min=1, max=50)
LENGTHS = (40, 1, 4, 5, 9, 16, 17, 23, 2)
TRIANGLE = torch.ones(40, 40).tril()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(pieces, "_BLOCK", 4)
    monkeypatch.setattr(pieces, "_MANY_SCORES", 100)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def inputs(length, keys=None, batch=2):
    keys = keys or length
    heads = torch.randn(batch, 6, length, 8), torch.randn(batch, 3, keys, 8), torch.randn(batch, 3, keys, 4)
    return (*heads, torch.rand(batch, keys) < 0.6)


def exported(function, keys=LENGTH):
    batch = Dim("batch", min=1, max=3)
    shapes = {0: batch, 2: LENGTH}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 1: keys}
    example = inputs(7, 7 if keys is LENGTH else 11)
    return hlo_export.export_to_stablehlo(Call(function), example, dynamic_shapes=(shapes,))


def scores_of(program, **sizes):
    """The count of scores in each piece."""
    ops = pieces.split_attention(program.polymorphic).main.walk()
    products = [op.operands[:2] for op in ops if op.kind == "hlo_export.attention"]
    return [math.prod(evaluate(n, sizes) for n in (*q.shape[:-1], k.shape[-2])) for q, k in products]


def under(mask):
    def attend(q, k, v, real):
        rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return F.scaled_dot_product_attention(
            q, k, v, mask(rows, columns, real[:, None, None]), enable_gqa=True
        )

    return attend


def by_products(q, k, v, real):
    bias = torch.full((q.shape[2],) * 2, -math.inf).triu(1)
    return (q @ k.repeat_interleave(2, 1).mT / 3 + bias).softmax(-1) @ v.repeat_interleave(2, 1)


CAUSAL = {
    "is_causal": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    "padded, so that some rows see nothing": under(lambda i, j, real: (j <= i) & real),
    "strict": under(lambda i, j, _: i > j),
    "negated": under(lambda i, j, _: ~(j >= i + 1)),
    "a window": under(lambda i, j, _: (j - i <= 0) & (j > i - 3)),
    "additive": under(
        lambda i, j, real: torch.where(j > i, -math.inf, torch.where(real, 0.1 * j, -math.inf))
    ),
    "a buffer": under(lambda i, j, _: TRIANGLE[: len(i), : len(j)] != 0),
    "products": by_products,
}
OTHERS = {
    "no mask": under(lambda *_: None),
    "padding": under(lambda i, j, real: real),
    "the other triangle": under(lambda i, j, _: j >= i),
    "one ahead": under(lambda i, j, _: j <= i + 1),
    "a prefix": under(lambda i, j, real: (j <= i) | real),
    "a shifted buffer": under(lambda i, j, _: TRIANGLE[40 - len(i) :, : len(j)] != 0),
    "finite": under(lambda i, j, real: torch.where((j <= i) & real, 0, torch.finfo().min)),
}
CASES = CAUSAL | OTHERS


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_pieces_give_eagers_result(name, small_blocks):
    model = hlo_export.to_tflite(exported(CASES[name]))
    for length in LENGTHS:
        given = inputs(length, batch=1 + length % 3)
        torch.testing.assert_close(model(*given), CASES[name](*given))


@pytest.mark.parametrize("name", CASES)
def test_only_a_triangle_that_is_surely_hidden_is_skipped(name, small_blocks):
    scores, whole = scores_of(exported(CASES[name]), batch=1, length=40), 6 * 40 * 40
    assert max(scores) <= whole / 3
    assert sum(scores) <= whole * 5 / 8 if name in CAUSAL else sum(scores) == whole


@pytest.mark.parametrize("name", ["is_causal", "behind a cache"])
def test_more_or_fewer_keys_than_queries(name, small_blocks):
    function = CAUSAL.get(name) or under(lambda i, j, _: j <= i + (len(j) - len(i)))
    program = exported(function, KEYS)
    model = hlo_export.to_tflite(program)
    assert sum(scores_of(program, batch=1, length=40, keys=50)) < 6 * 40 * 50 * 0.75
    for sizes in ((40, 50), (1, 1), (3, 50), (40, 1), (30, 12), (13, 20)):
        given = inputs(*sizes)
        torch.testing.assert_close(model(*given), function(*given))


def test_a_nan_in_a_hidden_key_or_value_spreads_as_in_eager(small_blocks):
    function = CAUSAL["padded, so that some rows see nothing"]
    model = hlo_export.to_tflite(exported(function))
    for length, place in ((40, 39), (40, 12), (40, 0), (9, 8), (9, 2), (6, 3), (3, 2)):
        for operand in range(3):
            given = inputs(length)
            given[operand][0, 1, place, 2] = math.nan
            torch.testing.assert_close(model(*given), function(*given), equal_nan=True)


def test_weights_that_are_returned_are_computed_once(small_blocks):
    def function(q, k, v, _):
        weights = (q[:, :3] @ k.mT).softmax(-1)
        return weights @ v, weights

    assert hlo_export.to_tflite(exported(function)).report().ops["SOFTMAX"] == 1


def test_short_bounds_and_accelerators_keep_attention_whole(monkeypatch):
    program = exported(OTHERS["no mask"])
    assert hlo_export.to_tflite(program).report().ops["SOFTMAX"] == 1
    monkeypatch.setattr(pieces, "_BLOCK", 4)
    monkeypatch.setattr(pieces, "_MANY_SCORES", 100)
    fixed = program.refine(batch=1, length=40)
    assert hlo_export.to_tflite(fixed).report().ops["SOFTMAX"] == 3
    assert hlo_export.to_tflite(fixed, target="gpu").report().ops["SOFTMAX"] == 1


def test_the_mask_of_transformers_at_full_size():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = hf.LlamaModel(hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes))
    call = Call(lambda ids: llama(ids, use_cache=False)[0])
    call.llama = llama.eval()
    shapes = ({0: Dim("batch", min=1, max=2), 1: Dim("length", min=1, max=2048)},)
    program = hlo_export.export_to_stablehlo(call, (torch.ones(2, 9, dtype=int),), dynamic_shapes=(shapes,))
    assert sum(scores_of(program, batch=1, length=2048)) == 4 * 2048**2 * 5 / 8
    model = hlo_export.to_tflite(program)
    for length in (1, 257, 2048, 700):
        ids = torch.randint(50, (1, length))
        np.testing.assert_allclose(model(ids), call(ids).detach(), atol=2e-4)
