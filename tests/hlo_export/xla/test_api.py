"""hlo_export.xla by itself, which needs no torch_xla."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import ExportError, FormatError, ShapeError, SizeLimitWarning
from hlo_export.xla import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
    save_as_stablehlo,
    save_torch_model_as_stablehlo,
)
from tests.harness import assert_matches
from tests.hlo_export.xla.samples import SAVED, SHAPES, Sample, exported, inputs

load = StableHLOGraphModule.load


def check(module, *size):
    args = inputs(*size)
    assert_matches(module(*args), Sample().requires_grad_(False)(*args))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def static():
    return exported_program_to_stablehlo(exported())


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "theirs")


def test_max_pool_with_dynamic_height_and_width():
    height, width = 2 * Dim("height", min=1, max=320), 2 * Dim("width", min=1, max=320)
    model = nn.MaxPool2d(2)
    program = torch.export.export(
        model, (torch.randn(1, 1, 320, 320),), dynamic_shapes=({2: height, 3: width},)
    )
    module = exported_program_to_stablehlo(program)
    assert "tensor<1x1x?x?xf32>" in module.get_stablehlo_text("forward")
    assert module.get_stablehlo_bytecode().startswith(b"ML\xefR")
    for size in [(2, 2), (64, 48), (640, 640)]:
        assert torch.equal(module.evaluate("forward", [x := torch.randn(1, 1, *size)]), model(x))
    with pytest.raises(ShapeError, match="height"):
        module(torch.randn(1, 1, 642, 2))


def test_a_batch_of_one_is_served_only_on_trust():
    with pytest.warns(SizeLimitWarning, match="trust_small_sizes"):
        module = exported_program_to_stablehlo(exported(SHAPES))
    with pytest.raises(ShapeError, match="batch"):
        module(*inputs(1, 4))
    with pytest.warns(SizeLimitWarning, match="may be wrong"):
        module = exported_program_to_stablehlo(
            exported(SHAPES), StableHLOExportOptions(trust_small_sizes=True)
        )
    check(module, 1, 4)


@pytest.mark.parametrize("dynamism", ["polymorphic", "bounded"])
def test_a_dynamic_bundle_loads_with_the_models_own_arguments(dynamism, tmp_path):
    options = StableHLOExportOptions(dynamism=dynamism)
    save_torch_model_as_stablehlo(Sample().eval(), inputs(), tmp_path, options, dynamic_shapes=SHAPES)
    module = load(tmp_path)
    assert ("#stablehlo.bounds" in module.get_stablehlo_text()) == (dynamism == "bounded")
    for size in [(1, 4), (4, 16)]:
        check(module, *size)


def test_a_polymorphic_function_stands_alone(tmp_path):
    save_torch_model_as_stablehlo(Sample().eval(), inputs(), tmp_path, dynamic_shapes=SHAPES)
    (tmp_path / "hlo_export.mlirbc").unlink()
    check(module := load(tmp_path), 3, 10)
    with pytest.raises(ShapeError, match="batch"):
        module(*inputs(5, 10))


def test_state_and_odd_weights_survive(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))
            self.register_buffer("half/way", torch.tensor([0.5, 3]).bfloat16())

        def forward(self, x):
            return self.total.add_(x) * self.get_buffer("half/way")

    save_torch_model_as_stablehlo(Counter().eval(), (torch.ones(2),), tmp_path)
    module = load(tmp_path)
    assert [module(torch.ones(2)).tolist() for _ in range(2)] == [[0.5, 3], [1, 6]]


def test_options(tmp_path):
    options = StableHLOExportOptions(include_human_readable_text=False, save_weights=False)
    save_as_stablehlo(exported(), tmp_path, options)
    assert sorted(map(str, contents(tmp_path))) == ["functions/forward.bytecode", "functions/forward.meta"]
    with pytest.raises(FormatError, match="without its weights"):
        load(tmp_path)(*inputs())
    located = exported_program_to_stablehlo(exported(), StableHLOExportOptions(export_node_metadata=True))
    assert "samples.py" in located.get_stablehlo_text()


def test_runs_and_saves_again_what_torch_xla_saved(tmp_path):
    check(module := load(SAVED))
    image, factor, extras = inputs()
    assert_matches(module(image, factor, dict(reversed(extras.items()))), module(image, factor, extras))
    for wrong in [
        (image.mT, factor, extras),
        (image.int(), factor, extras),
        (image, factor),
        (image, factor, {}),
    ]:
        with pytest.raises(ShapeError):
            module(*wrong)
    module.save(tmp_path)
    assert contents(tmp_path) == contents(SAVED)


def test_a_bundle_with_a_call_to_native_code_is_read_and_saved_but_not_run(theirs, tmp_path):
    body, _, end = load(theirs).get_stablehlo_text().rpartition(" return ")
    call = "stablehlo.custom_call @native() {has_side_effect = true} : () -> ()"
    (theirs / "functions" / "forward.bytecode").write_text(f"{body}{call}\n return {end}")
    module = load(theirs)
    module.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(theirs)
    with pytest.raises(ExportError, match="native code"):
        module(*inputs())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_never_unpickles(theirs, tmp_path):
    weight, trap = theirs / "data" / "conv.bias", Trap(str(tmp_path / "sprung"))
    with weight.open("wb") as file:
        np.save(file, np.array([trap], object))
    with pytest.raises(FormatError, match="nothing is unpickled"):
        load(theirs)
    weight.write_bytes(pickle.dumps(trap))
    with pytest.raises(FormatError, match="not an array"):
        load(theirs)
    assert not (tmp_path / "sprung").exists()


def with_meta(**changes):
    return lambda data: json.dumps({**json.loads(data), **changes}).encode()


DAMAGE = {
    "cut-bytecode": ("functions/forward.bytecode", lambda data: data[: len(data) // 2]),
    "scrambled-bytecode": ("functions/forward.bytecode", lambda data: data[:200] + b"\xff" * 64 + data[264:]),
    "cut-meta": ("functions/forward.meta", lambda data: data[:-9]),
    "bad-nesting": ("functions/forward.meta", with_meta(output_pytree_spec="[1, {}]")),
    "cut-weight": ("data/conv.weight", lambda data: data[:-4]),
    "huge-weight": (
        "data/conv.bias",
        lambda data: data.replace(b"(2,), }" + b" " * 12, b"(2" + b"0" * 12 + b",), }"),
    ),
    "reshaped-weight": ("data/conv.weight", lambda data: data.replace(b"(2, 3, 3, 3)", b"(3, 2, 3, 3)")),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("file", "change"), DAMAGE.values(), ids=list(DAMAGE))
def test_a_damaged_bundle_is_a_format_error(file, change, theirs):
    (theirs / file).write_bytes(change((theirs / file).read_bytes()))
    with pytest.raises(FormatError, match=file.partition("/")[2]):
        load(theirs)


def test_missing_parts_are_format_errors(theirs, tmp_path):
    (theirs / "functions" / "forward.bytecode").unlink()
    for folder, message in [
        (theirs, "missing"),
        (tmp_path, "not a torch_xla bundle"),
        (tmp_path / "no", "not exist"),
    ]:
        with pytest.raises(FormatError, match=message):
            load(folder)


def test_our_own_bytecode_has_a_checksum(static, tmp_path):
    static.save(tmp_path)
    with (tmp_path / "functions" / "forward.bytecode").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(FormatError, match="checksum"):
        load(tmp_path)


def test_replaces_a_bundle_but_nothing_else(static, theirs):
    (notes := theirs / "data" / "notes").write_text("mine")
    before = contents(theirs)
    for path in (theirs, notes, theirs.parent):
        with pytest.raises(ExportError, match="left alone"):
            static.save(path)
    assert contents(theirs) == before
    notes.unlink()
    static.save(theirs)
    check(load(theirs))
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_failed_save_leaves_the_earlier_bundle(static, theirs, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(ExportError, match="No space"):
        static.save(theirs)
    assert contents(theirs) == contents(SAVED) and list(theirs.parent.iterdir()) == [theirs]
