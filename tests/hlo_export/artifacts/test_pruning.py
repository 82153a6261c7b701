"""Keeping some of a program's outputs."""

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from torch import nn

import hlo_export
from hlo_export.cli import main
from tests.harness import BATCH, Case, assert_matches, f32, i64


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.body(x)
        right = self.right(hidden)
        return {"hidden": (x + 1, hidden), "version": 3, "found": right[right > 0], "left": self.left(hidden)}


def test_the_work_and_the_weights_of_dropped_outputs_go(tmp_path):
    case = Case(Heads(), f32(BATCH, 4))
    program = case.export().with_outputs("left")
    assert {name.split(".")[-2] for name in program.polymorphic.weights} == {"body", "left"}
    edge = hlo_export.to_tflite(program, verify=True)
    assert (edge.output_names, edge.report().ops["FULLY_CONNECTED"]) == (["left"], 2)
    for (x,) in map(case.inputs_at, ("min", "max")):
        found = edge(x)
        assert_matches(found["left"], case.module(x)["left"])
        assert (found["hidden"], found["version"], found["found"]) == (None, 3, None)
    edge.save(tmp_path / "left.tflite")
    assert hlo_export.verify(tmp_path / "left.tflite", case.module).ok


def test_a_field_keeps_all_its_tensors_and_a_second_choice_narrows_the_first():
    program = Case(Heads(), f32(BATCH, 4)).export().with_outputs("found", "hidden")
    assert program.signature.ports.outputs == ["hidden_0", "hidden_1", "found"]
    assert hlo_export.verify(program.with_outputs("found", "hidden_1")).ok
    with pytest.raises(hlo_export.ExportError, match="no output 'left'; the outputs are hidden_0, hidden_1"):
        program.with_outputs("left")


def test_a_kept_output_keeps_its_checks():
    table = torch.arange(5.0)
    program = Case(lambda ids: (table[ids], ids < 5), i64(BATCH, high=5)).export().with_outputs("output_0")
    with pytest.raises(hlo_export.InputError):
        program(torch.tensor([1, 5]))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def step(self, x):
        return {"total": self.total.add_(x).clone(), "twice": 2 * x}

    def read(self):
        return self.total.clone()


def test_methods_keep_their_state():
    x = torch.ones(2)
    methods = hlo_export.export_methods(Counter().eval(), {"step": (x,), "read": ()}).with_outputs("twice")
    edge = hlo_export.to_tflite(methods, verify=True)
    assert edge["step"](x)["total"] is None
    assert_matches(edge["read"](), x)


def test_the_commands_take_names_beside_the_destination(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    hf.ResNetModel(config).save_pretrained(tmp_path / "checkpoint")
    export = ["export", tmp_path / "checkpoint", "--shape", "pixel_values=1,3,16,16"]
    commands = [
        [*export, "--output", tmp_path / "bundle"],
        [*export, "-o", tmp_path / "a.tflite", "--output", "pooler_output", "--verify"],
        ["convert", tmp_path / "bundle", "-o", tmp_path / "b.tflite", "--output", "pooler_output"],
        ["verify", tmp_path / "b.tflite", tmp_path / "checkpoint"],
    ]
    for words in commands:
        done = CliRunner().invoke(main, list(map(str, words)))
        assert done.exit_code == 0, done.output
    for name in ("a.tflite", "b.tflite"):
        assert hlo_export.TFLiteModel.load(tmp_path / name).output_names == ["pooler_output"]
    assert "Missing option '-o'" in CliRunner().invoke(main, ["convert", "bundle"]).output
