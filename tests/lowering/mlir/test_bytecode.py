import random

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.extend.mlir.dialects import stablehlo
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export import ExportError, FormatError
from lowering.ir.paths import portable_path
from lowering.mlir import bindings
from tests.harness import BATCH, SEQ, Case, bare_xla, f32, i64

H = Dim("h", min=3, max=9)
CASES = {
    "pool": Case(nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True), f32(1, 2, H, SEQ)),
    "conv": Case(
        nn.Sequential(nn.Conv1d(2, 3, 3, 2), nn.GELU(), nn.Flatten(), nn.Softmax(1)), f32(BATCH, 2, SEQ)
    ),
    "resize": Case(lambda x: F.interpolate(x, scale_factor=2, mode="linear")[..., 1::2], f32(1, 2, H)),
    "pad-and-gather": Case(lambda x, i: F.pad(x, (x.shape[0], 1))[:, i], f32(BATCH, SEQ), i64(H, high=4)),
    "sort-and-scan": Case(lambda x: (x.sort(1).values.cumsum(1), x.topk(2).indices), f32(BATCH, SEQ)),
    "loop": Case(nn.GRU(2, 2), f32(H, BATCH, 2)),
    "branch": Case(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), f32(H)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_round_trip_at_the_default_and_the_oldest_version(case):
    program = case.export()
    for options, place in (({}, "min"), ({"target": stablehlo.get_minimum_version()}, "untraced")):
        bytecode, inputs = program.bytecode(**options), case.inputs_at(place)
        with torch.no_grad():
            wanted = torch.utils._pytree.tree_leaves(case.module(*inputs))
        arrays = [x.numpy() for x in inputs]
        static = bare_xla.refined(bytecode, arrays)
        ours = torch.utils._pytree.tree_leaves(hlo_export.load(bytecode)(*inputs))
        for results in (bare_xla.compiled(static)(arrays), bare_xla.interpret(static, arrays), ours):
            torch.testing.assert_close(list(map(torch.as_tensor, results)), wanted)


def described(graph, names):
    """Each result as a hash of the ops, attributes and operands that compute it."""

    def number(*parts):
        return hash(repr(parts))

    names.update({x: number(place, x) for place, x in enumerate(graph.parameters)})
    effects = []
    for op in graph.ops:
        attributes = {
            key: x.tobytes() if isinstance(x, np.ndarray) else x for key, x in op.attributes.items()
        }
        regions = [described(region, names) for region in op.regions]
        location = None if op.name in ("constant", "size") else op.location
        location = location and (location.op, portable_path(location.file), location.line)
        whole = number(
            op.name, sorted(attributes.items()), [names[x] for x in op.operands], regions, location
        )
        names.update({x: number(whole, place, x) for place, x in enumerate(op.results)})
        effects += [whole] * (not op.results)
    return [names[x] for x in graph.results], effects


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_reading_bytecode_loses_nothing(case):
    program = case.export()
    loaded = hlo_export.load(program.bytecode())
    assert described(loaded.polymorphic.main, {}) == described(program.polymorphic.main, {})
    assert loaded.signature.to_json() == program.signature.to_json()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(7,), (7,)], r"axis 0 is 7, but must be 2\*h with 3 <= h <= 9"),
        ([(20,), (20,)], "axis 0 is 20"),
        ([(8,), (1,)], "args_1: axis 0 is 1"),
    ],
)
def test_others_get_the_shape_checks_too(shapes, message):
    bytecode = Case(lambda x, y: (x, y), f32(2 * H), f32(2 * H)).export().bytecode()
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        bare_xla.refined(bytecode, [np.zeros(shape, "float32") for shape in shapes])


def test_damaged_bytecode_is_refused():
    bytecode, rng = CASES["conv"].export().bytecode(), random.Random(0)
    stated_length = bytecode.index(b" bytes") - 1
    for position in [0, 3, 4, stated_length, len(bytecode) - 1, *rng.sample(range(len(bytecode)), 200)]:
        flipped = bytecode[:position] + bytes([bytecode[position] ^ 1]) + bytecode[position + 1 :]
        for damaged in (flipped, bytecode[:position]):
            with pytest.raises(FormatError):
                hlo_export.load(damaged)


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bindings, "FORMAT_VERSION", 2)
        bytecode = CASES["branch"].export().bytecode()
    with pytest.raises(FormatError, match="upgrade hlo-export"):
        hlo_export.load(bytecode)


@pytest.mark.parametrize("target", ["0.1.0", "99.0.0", "latest", 1])
def test_an_impossible_target_is_refused(target):
    with pytest.raises(ExportError, match="StableHLO version"):
        CASES["pool"].export().bytecode(target=target)
