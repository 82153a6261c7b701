import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export import ExportError, FormatError, export_to_stablehlo
from tests.fixtures.composites import every_composite
from tests.harness import BATCH, assert_matches

FIXTURES = Path(__file__).parents[2] / "fixtures"
X = torch.arange(12.0).view(3, 4)


def linear(seed):
    torch.manual_seed(seed)
    return export_to_stablehlo(nn.Linear(4, 2), dynamic_shapes=((BATCH, 4),))


@pytest.fixture(scope="module")
def first():
    return linear(1)


@pytest.fixture(scope="module")
def second():
    return linear(2)


@pytest.fixture
def saved(first, tmp_path):
    first.save(tmp_path / "a model é")
    return tmp_path / "a model é"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_same_model_gives_the_same_bytes(first, saved, tmp_path):
    linear(1).save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved)
    assert torch.equal(hlo_export.load(saved)(X), first(X))


def test_saving_replaces_a_bundle_and_keeps_other_files(second, saved):
    loaded = hlo_export.load(saved)
    wanted = loaded(X)
    (saved / "notes.txt").write_text("mine")
    second.save(saved)
    assert len(contents(saved)) == 4 and contents(saved)["notes.txt"] == b"mine"
    assert torch.equal(hlo_export.load(saved)(X), second(X))
    assert torch.equal(loaded(X[:2]), wanted[:2])


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_saving_never_replaces_what_is_not_a_bundle(first, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ExportError, match="a bundle"):
            first.save(path)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_full_disk_leaves_the_earlier_bundle(second, saved, monkeypatch):
    def fill(tensors, path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(saved)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill)
    for path in (saved, saved.with_name("new")):
        with pytest.raises(ExportError, match="No space left"):
            second.save(path)
    assert contents(saved) == before and os.listdir(saved.parent) == [saved.name]


@pytest.mark.parametrize("renames", range(3))
def test_a_save_that_is_killed_leaves_the_earlier_bundle(
    first, second, saved, tmp_path, monkeypatch, renames
):
    """The folder is copied as it stands before each rename, which is what a kill there would leave."""
    replace, calls = Path.replace, []

    def copying(source, target):
        if len(calls) == renames:
            shutil.copytree(saved, tmp_path / "killed")
        calls.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        second.save(saved)
    assert torch.equal(hlo_export.load(tmp_path / "killed")(X), first(X))
    second.save(tmp_path / "killed")
    assert contents(tmp_path / "killed") == contents(saved)


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.mlirbc", "*.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "altered"])
def test_damaged_files_are_refused(saved, pattern, damage):
    (file,) = saved.glob(pattern)
    data = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(
            data[:-9] if damage == "truncated" else data[:-2] + bytes([data[-2] ^ 64]) + data[-1:]
        )
    with pytest.raises(FormatError, match="a model é"):
        hlo_export.load(saved)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_newer_bundle_is_refused(saved):
    edit_manifest(saved, lambda manifest: manifest.update(version=99))
    with pytest.raises(FormatError, match="upgrade"):
        hlo_export.load(saved)


@pytest.mark.parametrize("way", ["relative", "absolute"])
def test_a_manifest_cannot_point_outside(saved, way):
    (weights,) = saved.glob("*.safetensors")
    outside = weights.rename(saved.parent / weights.name)
    path = str(outside) if way == "absolute" else f"../{outside.name}"
    edit_manifest(saved, lambda manifest: manifest["files"]["weights"].update(path=path))
    with pytest.raises(FormatError, match="outside its folder"):
        hlo_export.load(saved)


def test_fuzzed_manifests_load_or_are_refused(first, saved):
    rng, original, refused = random.Random(0), (saved / "manifest.json").read_bytes(), 0
    junk = [None, True, 1.0, -1, "", ".", "\0", "\ud800", "x" * 5000, [], [[]], {}, {"path": 1}]

    def mutate(holder):
        key = rng.choice(list(holder))
        if isinstance(holder[key], dict) and rng.random() < 0.8:
            mutate(holder[key])
        elif rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(junk)

    for trial in range(400):
        at = rng.randrange(len(original))
        texts = [original[:at] + rng.randbytes(1) + original[at + 1 :], original, b"[" * 100_000]
        (saved / "manifest.json").write_bytes(texts[trial % 2 if trial else 2])
        if trial % 2:
            edit_manifest(saved, mutate)
        try:
            assert torch.equal(hlo_export.load(saved)(X), first(X))
        except FormatError:
            refused += 1
    assert refused > 350


def test_saving_a_released_bundle_again_drops_its_authors_folders():
    path = FIXTURES / "generation-v1" / "decode"
    assert b"/lib/transformers/" in next(path.glob("*.mlirbc")).read_bytes()
    assert b"/lib/" not in hlo_export.load(path).bytecode()


def test_a_missing_path(tmp_path):
    with pytest.raises(ExportError, match="does not exist"):
        hlo_export.load(tmp_path / "nothing")


def test_odd_names_survive(tmp_path):
    key, weight = 'a "b"/{0}\\\né🙂', "w/'é\" __metadata__"

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer(weight, torch.tensor([2.0]))

        def forward(self, größe):
            return {key: größe[key] * getattr(self, weight)}

    shapes = ({key: {0: Dim("länge", min=1, max=5)}},)
    program = export_to_stablehlo(Net(), ({key: torch.ones(3)},), dynamic_shapes=shapes)
    program.save(tmp_path / "odd")
    for each in (
        hlo_export.load(tmp_path / "odd"),
        hlo_export.load(program.bytecode()),
        hlo_export.to_tflite(program),
    ):
        assert each({key: torch.ones(4)})[key].tolist() == [2.0] * 4
        with pytest.raises(hlo_export.ShapeError, match="länge"):
            each({key: torch.ones(6)})


@pytest.mark.parametrize("name", ["bundle-v1", "bytecode-v1.mlirbc", "torch-xla-v1", "model-v1.tflite"])
def test_every_released_format_still_opens(name):
    """The fixtures hold `max_pool1d(x, 2) * scale + total`, after `total += 1`, with scale 3 and total 10."""
    load = hlo_export.TFLiteModel.load if name.endswith(".tflite") else hlo_export.load
    program, x = load(FIXTURES / name), torch.arange(6.0)[None]
    assert program(x)["pooled"].tolist() == [[14, 20, 26]]
    assert program(x[:, :2])["pooled"].tolist() == [[15]]
    with pytest.raises(hlo_export.ShapeError, match=r"2\*pairs"):
        program(x[:, :3])


@pytest.mark.filterwarnings("ignore:LiteRT learns")
def test_every_released_composite_still_runs_and_converts():
    program = hlo_export.load(FIXTURES / "composites-v1.mlirbc")
    for run, rows in ((program, 2), (hlo_export.to_tflite(program), 5)):
        x = torch.randn(rows, 2, 4, 4)
        assert_matches(run(x), every_composite(x))
