"""Bundles and .tflite files of several methods, on the bare runtime and through the command."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import hlo_export
from hlo_export import ExportError, FormatError, TFLiteModel, export_methods, export_to_stablehlo, to_tflite
from tests.harness.bare_litert import without_xnnpack
from tests.harness.methods import Base, Counts, assert_follows, examples, shapes
from tests.hlo_export.test_cli import run

FIXTURES = Path(__file__).parents[1] / "fixtures"
SOURCE = "tests.harness.methods:Counts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    methods = [word for name in Counts.methods for word in ("--method", name)]
    run("export", SOURCE, "-o", folder / "net", *methods, "--shape", "x=rows,4", "--dim", "rows=1:8")
    run("convert", folder / "net", "-o", folder / "net.tflite")
    run("convert", folder / "net", "-o", folder / "inside.tflite", "--state", "variables")
    return folder


def test_the_weights_are_stored_once(tmp_path):
    model = Base()
    model.mix = nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 4)).eval()
    programs = export_methods(model, examples(model), dynamic_shapes=shapes(model))
    programs.save(tmp_path / "net")
    weights = sum(x.nbytes for x in model.parameters())
    assert sum(file.stat().st_size for file in (tmp_path / "net").iterdir()) < 1.3 * weights
    assert to_tflite(tmp_path / "net").file.size < 1.3 * weights
    programs["peek"].save(tmp_path / "net")
    assert len(list((tmp_path / "net").iterdir())) == 3


def test_programs_of_two_exports_are_no_bundle(tmp_path):
    programs = export_methods(Base(), {"reset": ()})
    programs["other"] = export_to_stablehlo(Base().reset, ())
    with pytest.raises(ExportError, match="do not have one state"):
        programs.save(tmp_path / "net")


@pytest.mark.parametrize(
    "methods",
    [None, {}, {"step": 3}, {"\x1b": {}}, {"step": {"files": {"program": {"path": "../x", "sha256": ""}}}}],
)
def test_a_damaged_list_of_methods_is_refused(methods, tmp_path):
    export_methods(Base(), {"reset": ()}).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "methods": methods}))
    with pytest.raises(FormatError, match="manifest"):
        hlo_export.load(tmp_path)


def test_an_earlier_file_keeps_a_state_for_each_signature():
    """Both signatures add to a `total` that starts at 10, and give it."""
    loaded, x = TFLiteModel.load(FIXTURES / "separate-states-v1.tflite"), torch.tensor([2.0])
    assert [loaded[name](x).item() for name in ("first", "second", "first")] == [12, 12, 14]
    loaded["second"].load_state({"total": x})
    assert (loaded["first"].state["total"].item(), loaded["second"](x).item()) == (14, 4)


@pytest.mark.parametrize("open_file", [Interpreter, without_xnnpack])
@torch.no_grad()
def test_the_bare_interpreter_keeps_variables(folder, open_file):
    model, x = Counts(), torch.randn(7, 4)
    first, second = (open_file(str(folder / "inside.tflite")) for _ in range(2))
    for name in ("step", "peek", "step", "reset", "peek", "step"):
        if name == "reset":
            first.get_signature_runner(name)(), model.reset()
        else:
            found = first.get_signature_runner(name)(x=x.numpy())
            np.testing.assert_allclose(found["output"], getattr(model, name)(x), atol=1e-5)
    second.get_signature_runner("set_state")(**first.get_signature_runner("get_state")())
    np.testing.assert_allclose(
        second.get_signature_runner("step")(x=x.numpy())["output"], model.step(x), atol=1e-5
    )


@pytest.mark.parametrize("name", ["net", "net.tflite", "inside.tflite"])
@torch.no_grad()
def test_the_commands_take_several_methods(folder, name, tmp_path):
    path, model, x = folder / name, Counts(), torch.randn(7, 4)
    assert all(word in run("inspect", path) for word in (*Counts.methods, "level: float32[4]"))
    assert json.loads(run("inspect", path, "--json"))
    assert "mixed orders" in run("verify", path, SOURCE)
    np.save(tmp_path / "x.npy", x)
    kept = "--state-file", tmp_path / "state.npz"
    for method in ("step", "peek"):
        run("run", path, tmp_path / "x.npy", "--method", method, "-o", tmp_path / "y.npy", *kept)
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), getattr(model, method)(x), atol=1e-5)
    run("run", path, "--method", "reset", *kept)
    assert np.load(tmp_path / "state.npz")["count"] == 0
    assert "'step', 'peek', 'reset'" in run("run", path, "--method", "stop", status=1)


def test_convert_fixes_the_dims_of_all(folder, tmp_path):
    run("convert", folder / "net", "-o", tmp_path / "two.tflite", "--dim", "rows=2", "--verify")
    assert_follows(TFLiteModel.load(tmp_path / "two.tflite"), Counts(), sizes=[2])


def test_a_shape_may_be_for_one_method(tmp_path):
    export = "export", SOURCE, "--method", "step", "--method", "peek", "-o", tmp_path / "net"
    run(*export, "--shape", "x=2,4", "--shape", "peek.x=5,4")
    assert [each.signature.inputs[0].shape for each in hlo_export.load(tmp_path / "net").values()] == [
        (2, 4),
        (5, 4),
    ]
    assert "peek needs a --shape" in run(*export, "--shape", "step.x=2,4", status=1)
    assert "no input of step or peek" in run(*export, "--shape", "x=2,4", "--shape", "y=1", status=1)


def test_a_file_does_not_choose_a_method_and_its_text(tmp_path):
    class Writes(Base):
        def dump(self, path):
            return self.level * len(path)

    export_methods(Writes(), {"dump": ("notes.txt",)}).save(tmp_path / "net")
    with pytest.raises(ExportError, match="asks to call 'dump'"):
        hlo_export.verify(tmp_path / "net", Writes())
    assert hlo_export.verify(tmp_path / "net", {"dump": Writes().dump}).ok


class Trains(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def train(self, x):
        self.weight.data.add_(x)


def test_a_training_step_may_be_named_train(tmp_path):
    methods = "--method", "train", "--method", "forward", "--shape", "x=2", "--shape", "input=2"
    assert "mixed orders" in run(
        "export", f"{__name__}:Trains", "-o", tmp_path / "net.tflite", *methods, "--verify"
    )
