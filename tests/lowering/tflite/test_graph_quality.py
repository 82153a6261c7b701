"""What the converted graphs consist of, and how much of them XNNPACK runs."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hlo_export import LoweringError, to_tflite
from tests.harness import bare_litert
from tests.harness.models import BATCH, IMAGE_AXES, assert_close, conv_net, decoder, export, image, text

HEAVY = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "MAX_POOL_2D", "SOFTMAX", "GELU"}


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_a_conv_net_is_one_fused_channels_last_partition():
    model, program = conv_net()
    edge = to_tflite(program)
    report = edge.report()
    assert (report.partitions, report.undelegated) == (1, {})
    assert report.ops["TRANSPOSE"] == 2  # the image, and the features that are returned
    assert report.ops["CONV_2D"] == 2 and report.ops["DEPTHWISE_CONV_2D"] == 1
    assert report.ops.keys().isdisjoint({"MUL", "RSQRT", "RELU", "RELU6", "BROADCAST_TO", "FILL"})
    assert_close(edge(*image(3, 9, 31)), model(*image(3, 9, 31)))


def test_a_transformer_has_its_heavy_ops_delegated_and_its_tied_weight_once():
    model, program = decoder()
    edge = to_tflite(program)
    report = edge.report()
    assert HEAVY.isdisjoint(report.undelegated) and report.partitions <= 3
    assert report.ops.keys().isdisjoint({"BROADCAST_TO", "TILE"})
    assert report.bytes < weight_bytes(model) + model.words.weight.nbytes / 2
    assert_close(edge(*text(3, 40)), model(*text(3, 40)))


def test_a_weight_that_is_used_both_ways_round_is_stored_once():
    weight = torch.randn(100, 80) / 10

    def fn(x):
        return F.linear(x, weight).relu() @ weight + 1

    edge = to_tflite(export(fn, torch.randn(2, 80), {0: BATCH}))
    assert edge.report().bytes < 1.5 * weight.nbytes and not edge.report().undelegated
    assert_close(edge(x := torch.randn(3, 80)), fn(x))


def test_work_on_weights_alone_is_folded_and_unused_work_is_dropped():
    weight = torch.randn(5, 6)

    def fn(x):
        x.cumsum(0).tanh()
        return x @ (weight.exp() * 2).t().flip(0) + weight.sum(1)

    x = torch.randn(3, 6)
    edge = to_tflite(export(fn, x))
    assert edge.report().ops == {"FULLY_CONNECTED": 1}
    assert_close(edge(x), fn(x))


def test_a_linear_layer_on_flattened_rows_needs_no_reshape():
    layer = nn.Linear(6, 5).requires_grad_(False)

    def fn(x):
        return torch.addmm(layer.bias, x.view(-1, 6), layer.weight.t()).view(*x.shape[:2], 5)

    edge = to_tflite(export(fn, torch.randn(2, 9, 6), {0: BATCH, 1: IMAGE_AXES[2]}))
    assert (edge.report().partitions, edge.report().undelegated) == (1, {})
    assert_close(edge(x := torch.randn(4, 11, 6)), fn(x))


def test_upsampling_stays_in_xnnpack():
    model = nn.Sequential(
        nn.ConvTranspose2d(3, 4, 4, 2, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    edge = to_tflite(export(model, *image(), IMAGE_AXES))
    report = edge.report()
    assert (report.partitions, report.undelegated) == (1, {})
    assert "RELU" not in report.ops
    assert_close(edge(*image(1, 9, 8)), model(*image(1, 9, 8)))


def test_keep_nan_false_leaves_the_bare_pool():
    program = export(nn.MaxPool2d(2), torch.zeros(1, 1, 4, 4))
    assert to_tflite(program, keep_nan=False).report().ops.keys() == {"RESHAPE", "MAX_POOL_2D"}


def test_the_report_prints_and_is_json():
    report = to_tflite(conv_net()[1]).report()
    assert "2 CONV_2D" in str(report) and "XNNPACK partitions: 1" in str(report)
    assert json.loads(json.dumps(report.to_json()))["ops"] == report.ops


def test_operators_have_the_versions_that_their_uses_need(tmp_path):
    grouped = torch.randn(4, 2, 2, 2)

    def fn(x):
        return (
            F.conv2d(x, grouped, groups=2),
            F.conv2d(x, grouped[:, :1], groups=4, dilation=2),
            F.interpolate(x, size=(5, 7), mode="bilinear"),
            x.long() + 1,
            x.half(),
            x.flip(2) > 0,
        )

    to_tflite(export(fn, torch.randn(2, 4, 3, 3))).save(path := tmp_path / "model.tflite")
    expected = {
        "CONV_2D": 6,
        "DEPTHWISE_CONV_2D": 2,
        "RESIZE_BILINEAR": 3,
        "ADD": 4,
        "CAST": 5,
        "REVERSE_V2": 1,
    }
    assert expected.items() <= bare_litert.versions(path).items()


def test_all_that_has_no_kernel_is_reported_with_its_op_and_line():
    def fn(x):
        wide = x.double()
        return wide.sin(), wide.cumsum(0)

    with pytest.raises(LoweringError) as caught:
        to_tflite(export(fn, torch.randn(3, 2, dtype=torch.float64), {0: BATCH}))
    assert [obstacle.op for obstacle in caught.value.obstacles] == ["aten.sin.default", "aten.cumsum.default"]
    for part in ("test_graph_quality.py", "return wide.sin()", "float64", "narrow_64bit=True"):
        assert part in str(caught.value)
