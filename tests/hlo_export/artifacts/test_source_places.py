"""No artifact holds its author's folders, though errors and warnings at export show them."""

import importlib
import sys
import warnings

import jax
import numpy as np
import pytest
import torch
from torch.export import Dim

import hlo_export
from hlo_export import xla
from lowering.ir.paths import portable_path, portable_text

SOURCE = """
import jax.numpy as jnp
import torch

class Net(torch.nn.Module):
    def forward(self, table, x, ids):
        if len(x) == 7:
            open(f"{__file__}.table")
        assert x.sum() < 1e6, f"see {__file__}"
        return table.narrow(0, 0, len(x)) * x + torch.relu(table[ids]).sum()

class Plain(torch.nn.Module):
    def forward(self, x):
        return x.sin()

def sine(x):
    return jnp.sin(x[1:] + x[:-1])
"""
ARGS = torch.ones(9), torch.ones(4), torch.tensor([1])
SHAPES = {0: Dim("rows", min=1, max=20)}, {0: Dim("used", min=1, max=20)}, None


@pytest.fixture
def imported_from(tmp_path, monkeypatch):
    def forget():
        for name in ("zoo", "zoo.nets"):
            sys.modules.pop(name, None)

    def load(folder):
        forget()
        (package := tmp_path / folder / "zoo").mkdir(parents=True)
        (package.parent / "__init__.py").touch()
        (package / "__init__.py").touch()
        (package / "nets.py").write_text(SOURCE)
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("zoo.nets")

    yield load
    forget()


def every_artifact(nets, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = hlo_export.export_to_stablehlo(nets.Net(), ARGS, dynamic_shapes=SHAPES)
    assert program.signature.limits and program.signature.sizes.requirements
    traced = torch.export.export(nets.Plain(), (torch.ones(2),))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n", constraints=["n >= 2"]), np.float32)
    imported = hlo_export.load(jax.export.export(jax.jit(nets.sine))(spec))
    programs = {"eager": program, "traced": hlo_export.export_to_stablehlo(traced), "jax": imported}
    found = {"to_jax": bytes(programs["traced"].to_jax().serialize())}
    for name, each in programs.items():
        each.save(folder / name)
        hlo_export.to_tflite(each).save(folder / f"{name}.tflite")
        xla.save_as_stablehlo(
            each, folder / f"{name}-xla", xla.StableHLOExportOptions(export_node_metadata=True)
        )
        found.update({f"{name} code": each.bytecode(), f"{name} text": each.text().encode()})
    files = filter(lambda entry: entry.is_file(), folder.rglob("*"))
    return {**found, **{str(file.relative_to(folder)): file.read_bytes() for file in files}}


def test_the_same_model_gives_the_same_bytes_wherever_it_lies(imported_from, tmp_path):
    first = every_artifact(imported_from("alice secret"), tmp_path / "first")
    second = every_artifact(imported_from("home/bob/secret-v2"), tmp_path / "second")
    assert [name for name in first if first[name] != second.get(name)] == []
    for folder in (b"secret", tmp_path.name.encode(), b"site-packages", sys.prefix.encode()):
        assert [name for name, data in first.items() if folder in data] == []
    assert b"zoo/nets.py" in first["eager code"] and b"zoo/nets.py" in first["jax code"]


def test_an_export_shows_the_real_path_and_a_loaded_program_the_portable_one(imported_from, monkeypatch):
    nets = imported_from("project")
    with pytest.warns(hlo_export.SizeLimitWarning) as caught:
        program = hlo_export.export_to_stablehlo(nets.Net(), ARGS, dynamic_shapes=SHAPES)
    assert any(f"at {nets.__file__}:10\n    return table.narrow" in str(each.message) for each in caught)
    beyond = *ARGS[:2], torch.tensor([99])
    with pytest.raises(hlo_export.InputError, match=f"at {nets.__file__}:10\n    return table"):
        program(*beyond)
    with pytest.raises(hlo_export.InputError, match=r"at zoo/nets\.py:10$"):
        hlo_export.load(program.bytecode())(*beyond)


@pytest.mark.parametrize(
    ("file", "portable"),
    [
        ("/home/ann/my nets/net.py", "net.py"),
        (r"C:\Users\Ann\net.py", "net.py"),
        (r"\\server\ann\net.py", "net.py"),
        ("../../ann/net.py", "net.py"),
        ("/home/ann/.venv/lib/site-packages/timm/models/resnet.py", "timm/models/resnet.py"),
        ("<eval_with_key>.12 from /home/ann/net.py:3 in wrapped", "<eval_with_key>"),
        (np.__file__, "numpy/__init__.py"),
        ("", ""),
    ],
)
def test_a_portable_path(file, portable):
    assert portable_path(file) == portable == portable_path(portable)


@pytest.mark.parametrize(
    ("text", "portable"),
    [
        ("/home/ann/my nets/net.py:3", "net.py:3"),
        ("it fails\n  at /home/ann/my nets/net.py:3\n    x / y", "it fails\n  at net.py:3\n    x / y"),
        ("no file '/home/ann/my nets/table.pt'", "no file 'table.pt'"),
        ("no file \"/home/ann's nets/a.pt\" or '/ann/b.pt'", "no file \"a.pt\" or 'b.pt'"),
        (r"see C:\Users\Ann Lee\notes.txt for more", "see notes.txt for more"),
        (r"see C:\Users\ann\notes.txt, or (~/nets/a.md)", "see notes.txt, or (a.md)"),
        *(
            (text, text)
            for text in ("n //2/3 and h/w/2", "see https://pytorch.org/docs/a.html", "'/' or '/'")
        ),
    ],
)
def test_paths_in_a_message(text, portable):
    assert portable_text(text) == portable
