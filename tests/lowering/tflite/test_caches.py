"""Grouped-query attention, and writes of consecutive rows."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from hlo_export import InputError
from hlo_export.runtime.litert.runner import Runner
from tests.harness import BATCH, SEQ, TARGETS, Case, boolean, check, f32, i64

NEW = Dim("new", min=1, max=4)
HEADS = f32(BATCH, 6, NEW, 8), f32(BATCH, 2, SEQ, 8), f32(BATCH, 2, SEQ, 8)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def by_products(q, k, v, mask):
    return (q @ repeated(k).mT + mask).softmax(-1) @ v.repeat_interleave(3, 1)


ATTENTION = {
    "enable_gqa": Case(
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True, is_causal=True), *HEADS
    ),
    "expand": Case(
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask),
        *HEADS,
        boolean(BATCH, 1, NEW, SEQ),
    ),
    "a bias for each head": Case(
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *HEADS, f32(6, 1, SEQ)
    ),
    "products": Case(by_products, *HEADS, f32(NEW, SEQ)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ATTENTION)
def test_keys_are_not_repeated(name, target):
    run = check(ATTENTION[name], target)
    if target == "tflite":
        products = [each for each in run.file.runner().nodes() if each["op_name"] == "BATCH_MATMUL"]
        tensors = run.file.packed().Subgraphs(0).Tensors
        assert [tensors(int(each["inputs"][1])).Shape(1) for each in products] == [2, 2]


def test_heads_that_are_tiled_are_not_taken_for_groups():
    check(Case(lambda q, k, v: q @ k.repeat(1, 3, 1, 1).mT, *HEADS), "tflite")


@pytest.mark.parametrize(("group", "new"), [(1, 1), (3, 1), (3, 4), (3, 6)])
def test_a_long_cache_can_be_the_left_operand_of_few_rows(group, new):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v.mT, enable_gqa=True)

    length = Dim("length", min=1, max=2000)
    case = Case(attend, f32(1, 2 * group, new, 8), f32(1, 2, length, 8), f32(1, 2, 8, length))
    model = hlo_export.to_tflite(case.export(), repack_cache=False)
    for rows in (1, 77, 2000):
        given = torch.randn(1, 2 * group, new, 8), torch.randn(1, 2, rows, 8), torch.randn(1, 2, 8, rows)
        torch.testing.assert_close(model(*given), attend(*given))
    graph = model.file.packed().Subgraphs(0)
    products = [each for each in model.file.runner().nodes() if each["op_name"] == "BATCH_MATMUL"]
    are_left = [each["inputs"][0] in graph.InputsAsNumpy() for each in products]
    assert are_left == [group * new <= 16] * 2


def assigned(cache, rows, places):
    cache = cache.clone()
    cache[:, places] = rows
    return cache


CACHE, ROWS, START = f32(2, SEQ, 3), f32(2, NEW, 3), i64(low=0, high=1)
WRITES = {
    "index_copy": Case(lambda x, y, i: x.index_copy(1, torch.arange(y.shape[1]) + i, y), CACHE, ROWS, START),
    "the last rows": Case(
        lambda x, y: assigned(x, y, torch.arange(x.shape[1] - y.shape[1], x.shape[1])), CACHE, ROWS
    ),
    "one row": Case(assigned, CACHE, f32(2, 1, 3), i64(1, low=-4, high=4)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WRITES)
def test_consecutive_rows_are_one_write(name, target):
    run = check(WRITES[name], target)
    assert target != "tflite" or run.report().ops["DYNAMIC_UPDATE_SLICE"] == 1


def test_rows_past_the_end_fail_and_rows_across_zero_wrap():
    run, cache, rows = check(WRITES["index_copy"], "tflite"), torch.zeros(2, 5, 3), torch.ones(2, 2, 3)
    assert run(cache, rows, torch.tensor(3))[0, :, 0].tolist() == [0, 0, 0, 1, 1]
    for start in (4, -1):
        with pytest.raises(InputError):
            run(cache, rows, torch.tensor(start))
    check(Case(lambda x, y, i: assigned(x, y, torch.arange(2) + i - 1), CACHE, f32(2, 2, 3), START), "tflite")


def test_rows_are_repeated_by_a_gather():
    run = check(
        Case(lambda x, y: x[:, None].expand(-1, len(y), -1).contiguous(), f32(BATCH, 16), f32(SEQ)), "tflite"
    )
    assert "BROADCAST_TO" not in run.report().ops


def test_a_cache_that_creeps_gets_headroom_and_stays_right():
    case = Case(lambda x: torch.cat([x, x[-1:] + 1]) * 1, f32(Dim("rows", min=1, max=400), 1024))
    model, cache = hlo_export.to_tflite(case.export()), torch.zeros(260, 1024)
    with mock.patch.object(Runner, "reserve", autospec=True, side_effect=Runner.reserve) as reserve:
        for _ in range(141):
            cache = model(cache)
    assert [call.args[1] for call in reserve.call_args_list] == [[(326, 1024)], [(400, 1024)]]
    assert cache[259:, 0].tolist() == list(range(142))
