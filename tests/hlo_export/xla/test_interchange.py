"""Bundles pass both ways between hlo_export.xla and the real torch_xla."""

import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

import hlo_export.xla as ours
from tests.harness import Function, assert_matches
from tests.hlo_export.compile.test_training import Block, Transformer
from tests.hlo_export.xla.samples import SHAPES, Sample, exported, inputs

theirs = pytest.importorskip("torch_xla.stablehlo")


def on_cpu(results):
    return tree_map(lambda x: x.cpu(), results)


MODELS = {
    "sample": (Sample, inputs),
    "block": (lambda: Block(4, 6, 2), lambda: (torch.randn(2, 4, 8, 8),)),
    "transformer": (Transformer, lambda: (torch.randint(30, (2, 7)),)),
}


@pytest.mark.parametrize(("writer", "reader"), [(theirs, ours), (ours, theirs)], ids=["to-us", "to-them"])
@pytest.mark.parametrize(("build", "make"), MODELS.values(), ids=list(MODELS))
def test_static_bundles(build, make, writer, reader, tmp_path):
    model, args = build().eval().requires_grad_(False), make()
    writer.save_torch_model_as_stablehlo(model, make(), tmp_path)
    assert_matches(on_cpu(reader.StableHLOGraphModule.load(tmp_path)(*args)), model(*args))


@pytest.mark.parametrize("dynamism", ["bounded", "padded"])
def test_torch_xla_runs_a_bounded_bundle_at_every_size(dynamism, tmp_path):
    options = ours.StableHLOExportOptions(dynamism=dynamism, trust_small_sizes=True)
    ours.save_as_stablehlo(exported(SHAPES), tmp_path, options)
    module, model = theirs.StableHLOGraphModule.load(tmp_path), Sample().requires_grad_(False)
    for batch, height in [(1, 4), (3, 10), (4, 16)]:
        image, *others = inputs(batch, height)
        padded = F.pad(image, (0, 0, 0, 16 - height, 0, 0, 0, 4 - batch), value=math.nan)
        pooled, mean, ids, *shapes = on_cpu(
            module(padded, *others, torch.tensor(image.shape, dtype=torch.int32))
        )
        cropped = [
            x[tuple(map(slice, shape.tolist()))] for x, shape in zip((pooled, mean), shapes, strict=True)
        ]
        assert_matches([*cropped, ids], tree_leaves(model(image, *others)))


def test_runs_a_dynamic_bundle_that_torch_xla_cannot_run_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERIMENTAL_XLA_UNBOUNDED_DYNAMISM", "1")
    model = nn.Linear(4, 3).requires_grad_(False)
    program = torch.export.export(model, (torch.randn(2, 4),), dynamic_shapes=({0: Dim("batch")},))
    theirs.save_as_stablehlo(program, tmp_path)
    assert_matches(ours.StableHLOGraphModule.load(tmp_path)(x := torch.randn(5, 4)), model(x))


def test_torch_xla_may_save_over_our_bundle(tmp_path):
    first, second, x = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    ours.save_torch_model_as_stablehlo(first.eval(), (x,), tmp_path)
    theirs.save_torch_model_as_stablehlo(nn.Sequential(second, nn.Tanh()), (x,), tmp_path)
    assert_matches(ours.StableHLOGraphModule.load(tmp_path)(x), second(x).tanh())


def test_the_options_start_with_torch_xlas():
    wanted = list(dataclasses.asdict(theirs.StableHLOExportOptions()).items())
    assert list(dataclasses.asdict(ours.StableHLOExportOptions()).items())[: len(wanted)] == wanted


class Marked(nn.Module):
    def __init__(self, builder):
        super().__init__()
        self.builder, self.linear = builder, nn.Linear(4, 4)

    def forward(self, x):
        attributes = {
            "i": 1,
            "f": 0.1,
            "b": True,
            "s": 'a"b',
            "is": [1, 2],
            "fs": [0.5, 1.5],
            "bs": [True, False],
        }
        builder = self.builder("acme.op", attributes)
        y, z = builder.mark_inputs(x.sin(), x)
        y, z = builder.mark_outputs(self.linear(y) * z, y + z)
        return y - z


def test_a_composite_is_written_as_torch_xla_writes_it(tmp_path):
    from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder

    model, x = Marked(StableHLOCompositeBuilder).eval().requires_grad_(False), torch.randn(3, 4)
    written = []
    for writer in (theirs, ours):
        text = writer.exported_program_to_stablehlo(torch.export.export(model, (x,))).get_stablehlo_text()
        attributes, types = re.search(
            r'composite "acme.op" .*(composite_attributes = {.*?}), .* : (\(.*)', text
        ).groups()
        written.append((attributes, sorted(re.findall("tensor<.*?>", types))))
    assert written[0] == written[1]
    ours.save_torch_model_as_stablehlo(model, (x,), tmp_path)
    assert_matches(on_cpu(theirs.StableHLOGraphModule.load(tmp_path)(x)), model(x))


def test_a_custom_call_has_torch_xlas_target():
    with torch.library._scoped_library("mine", "DEF") as library:
        library.define("halves(Tensor x) -> (Tensor, Tensor)")
        library.impl("halves", lambda x: (torch.empty_like(x), x.new_empty(2)), "Meta")
        calls = []
        for writer in (theirs, ours):
            traced = torch.export.export(Function(lambda x: torch.ops.mine.halves(x)), (torch.ones(3),))
            options = writer.StableHLOExportOptions(custom_ops_allowed_in_graph={"mine"})
            text = writer.exported_program_to_stablehlo(traced, options).get_stablehlo_text()
            calls.append(
                re.search(
                    r"custom_call (@[\w.]+)\(%arg0\).* : .*?(tensor<3xf32>, tensor<2xf32>)", text
                ).groups()
            )
    assert calls[0] == calls[1]
