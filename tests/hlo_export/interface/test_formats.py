"""A save replaces only an earlier save, and writes only what the name promises."""

import os
import stat

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import hlo_export
from hlo_export import ExportError, edge, xla
from hlo_export.cli import main
from hlo_export.generation import folders
from hlo_export.runtime.xla import cache

X = torch.ones(1, 2)


@pytest.fixture(scope="module")
def program():
    return hlo_export.export_to_stablehlo(torch.nn.Linear(2, 2), (X,))


@pytest.fixture(scope="module")
def savers(program):
    converted = hlo_export.to_tflite(program)
    return {
        "bundle": program.save,
        "tflite": converted.save,
        "edge": edge.Model(converted.file, converted).export,
        "xla": xla.exported_program_to_stablehlo(program).save,
        "generation": lambda path: folders.save({"prefill": program, "decode": program}, path),
    }


@pytest.fixture(params=["bundle", "tflite", "edge", "xla", "generation"])
def save(request, savers):
    return savers[request.param]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "HOME": str(tmp_path / "home")})
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {entry: entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}


def put(file, data=b"mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return file


def command(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.parametrize("name", ["net", "net/.git/HEAD", "net/.env", "net/decode/notes.txt", "net/.a.lock"])
def test_the_users_files_are_left_alone_also_behind_a_link(save, tmp_path, name):
    put(tmp_path / name)
    (tmp_path / "link").symlink_to("net")
    before = contents(tmp_path)
    for path in ("net", "link"):
        with pytest.raises(ExportError, match="left alone"):
            save(path)
    assert contents(tmp_path) == before


def test_no_kind_replaces_another(savers, tmp_path):
    kinds = ["bundle", "tflite", "xla", "generation"]
    for kind in kinds:
        savers[kind](kind)
        savers[kind](kind)
    before = contents(tmp_path)
    for kind in kinds:
        for other in set(kinds) - {kind}:
            with pytest.raises(ExportError, match="left alone"):
                savers[kind](other)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("generation", ".git/HEAD"),
        ("generation", "decode/notes.txt"),
        ("generation", "decode/.hidden"),
        ("xla", "data/sample.npy"),
        ("xla", "functions/mine.mlir"),
        ("xla", "constants/.hidden"),
    ],
)
def test_a_file_that_was_added_to_our_folder_is_named_and_kept(savers, tmp_path, kind, name):
    savers[kind]("net")
    put(tmp_path / "net" / name, b"\x93NUMPY" if name.endswith(".npy") else b"mine")
    before = contents(tmp_path)
    with pytest.raises(ExportError, match=f"holds {name.removesuffix('/HEAD')}, which is no part"):
        savers[kind]("net")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("names", [["resnet"], ["encode", "decode"], ["prefill", "decode", "resnet"]])
def test_other_models_are_no_folder_for_generation(program, savers, tmp_path, names):
    for name in names:
        program.save(f"models/{name}")
    with pytest.raises(ExportError, match="left alone"):
        savers["generation"]("models")
    assert sorted(os.listdir("models")) == sorted(names)


def test_a_bundle_keeps_files_that_only_look_like_its_own(program, tmp_path):
    program.save("net")
    names = "weights-finetuned_epoch1.safetensors", "program-2024010120240202.mlirbc", ".download.partial"
    files = [put(tmp_path / "net" / name) for name in names]
    program.save("net")
    assert [file.read_bytes() for file in files] == [b"mine"] * 3


def test_the_cache_drops_only_its_own_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    os.environ["HLO_EXPORT_CACHE"] = str(tmp_path)
    mine = put(tmp_path / "mine.executable")
    cache.write(cache.entry_for(b"", ""), b"code")
    assert list(tmp_path.iterdir()) == [mine]


def test_a_pipe_is_not_replaced(save):
    os.mkfifo("pipe")
    with pytest.raises(ExportError, match="left alone"):
        save("pipe")
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_a_private_artifact_stays_private_and_a_link_stays_a_link(save, tmp_path):
    save("net")
    os.chmod("net", 0o700)
    os.symlink("net", "link")
    save("link")
    assert os.path.islink("link") and stat.S_IMODE(os.stat("net").st_mode) == 0o700


def test_a_damaged_or_empty_file_is_replaced(program, savers, tmp_path):
    for file in (put(tmp_path / "net.TFLITE", b"half"), put(tmp_path / "tmp1234", b"")):
        savers["tflite"](file)
        torch.testing.assert_close(hlo_export.TFLiteModel.load(file)(X), program(X))


@pytest.mark.parametrize("name", ["a.onnx", "a.ONNX", "a.mlpackage/", "a.pt", "a.litertlm", "a.mlir", ".npz"])
def test_a_suffix_never_lies(save, tmp_path, name):
    with pytest.raises(ExportError, match="fix: "):
        save(name)
    assert not contents(tmp_path)


def test_a_dot_in_a_name_is_no_suffix(save, tmp_path):
    save("Qwen2.5-0.5B")
    assert os.listdir() == ["Qwen2.5-0.5B"]


def test_a_tilde_is_the_home_folder(program, savers, tmp_path):
    loaders = {
        "bundle": hlo_export.load,
        "tflite": hlo_export.TFLiteModel.load,
        "xla": xla.StableHLOGraphModule.load,
    }
    for kind, load in loaders.items():
        savers[kind](f"~/{kind}")
        torch.testing.assert_close(load(f"~/{kind}")(X), program(X))
    np.save("home/x.npy", X)
    assert command("convert ~/bundle --output=~/net.tflite").exit_code == 0
    assert command("run ~/net.tflite input=~/x.npy --output=~/y.NPY").exit_code == 0
    np.testing.assert_allclose(np.load("home/y.NPY"), program(X), rtol=1e-5)
    assert os.listdir() == ["home"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert net.mlirbc -o net.mlirbc", "also an input"),
        ("convert net.mlirbc -o link.tflite", "also an input"),
        ("convert net -o link.tflite", "is not a TFLite file"),
        ("convert net -o new.litertlm", "hlo-export export CHECKPOINT"),
        ("convert net -o new.pte", "writes no .pte files"),
        ("run net x.npy -o ./x.npy", "also an input"),
        ("run net input=x.npy -o net/../x.npy", "also an input"),
        ("run net x.npy -o net.mlirbc", "another format"),
        ("run net x.npy -o y.csv", "writes no .csv files"),
        # The source is missing, so these show that the output is checked before the slow steps.
        ("export missing.pt2 -o new.onnx", "writes no .onnx files"),
        ("export missing.pt2 -o . --task generation", "left alone"),
    ],
)
def test_the_commands_refuse_and_change_nothing(program, tmp_path, line, message):
    program.save("net")
    (tmp_path / "link.tflite").symlink_to(put(tmp_path / "net.mlirbc", program.bytecode()))
    np.save("x.npy", X)
    before, result = contents(tmp_path), command(line)
    assert result.exit_code == 1 and message in result.output, result.output
    assert contents(tmp_path) == before
