"""The names of a file's tensors."""

from pathlib import Path

import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import hlo_export
from lowering.tflite.ir.graph import CHECK_PREFIX


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64)

    def forward(self, x):
        return self.project(x).tanh()


def names_of(model, **options):
    file = schema.ModelT.InitFromPackedBuf(hlo_export.to_tflite(model, **options).file.contents()[:])
    names = [tensor.name.decode() for tensor in file.subgraphs[0].tensors]
    assert len(set(names)) == len(names)
    return set(names)


@pytest.mark.parametrize("route", ["module", "bundle", "exported", "quantised"])
def test_results_and_weights_are_named_after_their_modules(route, tmp_path):
    model, args = nn.Sequential(Block(), Block(), nn.Softmax(1)).eval(), (torch.ones(2, 64),)
    if route == "exported":
        program = hlo_export.export_to_stablehlo(torch.export.export(model, args))
    else:
        program = hlo_export.export_to_stablehlo(model, args)
    if route == "bundle":
        program.save(program := tmp_path / "bundle")
    names = names_of(program, quantize="dynamic_int8" if route == "quantised" else None)
    assert {"0.project/linear", "0/tanh", "1/tanh", "1.project.weight", "1.project.bias"} <= names


def test_a_module_may_have_any_name(tmp_path):
    model = nn.Sequential()
    for name in (f"{CHECK_PREFIX}no;", 'a\0"\x1b\n\ud800', "层", "x" * 5000, "last"):
        model.add_module(name, nn.Tanh())
    hlo_export.export_to_stablehlo(model.eval(), (torch.ones(2),)).save(tmp_path / "bundle")
    names = names_of(tmp_path / "bundle")
    assert "层/tanh" in names
    assert all(name.isprintable() and len(name) < 200 and not name.startswith(CHECK_PREFIX) for name in names)
    assert not any(str(Path(__file__).parent) in name for name in names)
