"""SavedModels, as TensorFlow loads and serves them. `make test-tensorflow` runs these."""

import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

from hlo_export import (
    ExportError,
    SizeLimitWarning,
    export_methods,
    export_to_stablehlo,
    to_saved_model,
    to_tflite,
    xla,
)
from hlo_export.cli import main
from tests.harness import Function
from tests.harness.foreign import exported
from tests.harness.methods import Counts, examples, shapes

tf = pytest.importorskip("tensorflow")
N = Dim("n", min=1, max=9)
ALONE = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "jaxlib", "hlo_export"]))
import tensorflow as tf
print(tf.saved_model.load(sys.argv[1]).signatures["serving_default"](input=tf.ones((3, 2, 6, 4))))
"""


def served(path, key="serving_default"):
    loaded = tf.saved_model.load(str(path))

    def call(**inputs):
        results = loaded.signatures[key](**{name: tf.constant(np.asarray(x)) for name, x in inputs.items()})
        return {name: torch.as_tensor(x.numpy()) for name, x in results.items()}

    return call


def saved(model, args, shapes, path, **options):
    to_saved_model(program := export_to_stablehlo(model, args, dynamic_shapes=shapes, **options), path)
    return served(path), to_tflite(program, fixed_size=True)


@pytest.mark.parametrize("dynamism", ["polymorphic", "padded"])
def test_it_serves_every_size_and_refuses_the_rest(dynamism, tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GELU(), nn.MaxPool2d(2), nn.LayerNorm(2))
    shapes = ({0: N, 2: 2 * Dim("h", min=1, max=8)},)
    call, file = saved(model, (torch.ones(2, 2, 4, 4),), shapes, tmp_path / "m", dynamism=dynamism)
    for x in (torch.randn(1, 2, 2, 4), torch.randn(9, 2, 16, 4)):
        torch.testing.assert_close(call(input=x), {file.output_names[0]: model(x)}, atol=1e-3, rtol=1e-3)
    for x in (torch.ones(10, 2, 2, 4), torch.ones(1, 2, 3, 4)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            call(input=x)
    alone = subprocess.run([sys.executable, "-c", ALONE, tmp_path / "m"], capture_output=True, text=True)
    assert "shape=(3, 4, 3, 2)" in alone.stdout, alone.stderr


class Named(nn.Module):
    def forward(self, Image, extras):
        return {"Total.a": Image + extras["Bias.b"], "größe x": Image.sum() * extras["a b"]}


def test_names_are_those_of_the_tflite_file(tmp_path):
    args = torch.randn(3), {"Bias.b": torch.randn(3), "a b": torch.randn(1)}
    call, file = saved(Named(), args, None, tmp_path / "m")
    given = dict(
        zip([name.replace(" ", "_") for name in file.input_names], [args[0], *args[1].values()], strict=True)
    )
    wanted = dict(zip(file.output_names, Named()(*args).values(), strict=True))
    torch.testing.assert_close(call(**given), wanted)


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_state_goes_in_and_comes_out(tmp_path):
    model = nn.BatchNorm1d(3)
    call, _ = saved(model, (torch.ones(4, 3),), ({0: Dim("n", min=2, max=9)},), tmp_path / "m")
    state = served(tmp_path / "m", "initial_state")()
    for x in (torch.randn(2, 3), torch.randn(9, 3)):
        results = call(input=x, **state)
        state = {name: results.pop(f"{name}_updated") for name in state}
        torch.testing.assert_close(*results.values(), model(x), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(state, dict(model.named_buffers()))


def test_sizes_that_depend_on_values_and_checks(tmp_path):
    model = Function(lambda x, ids: x[ids][x[ids] > 0])
    call, file = saved(model, (torch.ones(5), torch.tensor([0, 1])), ((None, {0: N}),), tmp_path / "m")
    x, ids = torch.tensor([1.0, -1, 2, -2, 3]), torch.tensor([4, 1, 0, 0])
    for some in (ids, ids[1:2]):
        (result,) = call(**dict(zip(file.input_names, (x, some), strict=True))).values()
        torch.testing.assert_close(result, model(x, some))
    with pytest.raises(tf.errors.InvalidArgumentError, match="range"):
        call(**dict(zip(file.input_names, (x, ids + 1), strict=True)))


def test_the_command_takes_a_jax_function(tmp_path):
    (tmp_path / "f.mlir").write_text(exported(lambda x: jnp.cumsum(x, 0), "n, 2").mlir_module())
    for _ in range(2):
        run = CliRunner().invoke(
            main, ["convert", str(tmp_path / "f.mlir"), "-o", str(tmp_path / "f.savedmodel")]
        )
        assert run.exit_code == 0, run.output
    x = torch.randn(7, 2)
    torch.testing.assert_close(*served(tmp_path / "f.savedmodel")(x=x).values(), x.cumsum(0))


def test_torch_xlas_function(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(7, 3)
    xla.save_torch_module_as_tf_saved_model(
        model, (x[:2],), tmp_path / "m", "mine", "alias", dynamic_shapes=({0: N},)
    )
    torch.testing.assert_close(served(tmp_path / "m", "mine")(args_0=x), {"output_0": model(x)})
    loaded = tf.saved_model.load(str(tmp_path / "m"))
    assert np.allclose(loaded.f(x.numpy())[0], model(x).detach(), atol=1e-6)


def test_another_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="left alone"):
        to_saved_model(exported(jnp.sin, "2"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_names_that_differ_only_by_case(tmp_path):
    class Product(nn.Module):
        def forward(self, A, a, A_1):
            return A @ a + A_1

    args = torch.randn(3, 2), torch.randn(2), torch.randn(3)
    call, _ = saved(Product(), args, None, tmp_path / "m")
    torch.testing.assert_close(*call(A=args[0], a_1=args[1], A_1_1=args[2]).values(), Product()(*args))


@pytest.mark.parametrize("name", ["assets/vocabulary.txt", "variables/.notes", ".git"])
def test_a_file_that_was_added_is_left_alone(tmp_path, name):
    to_saved_model(function := exported(jnp.sin, "2"), tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ExportError, match=f"holds {name}"):
        to_saved_model(function, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_it_holds_no_folder_of_its_author(tmp_path):
    model = Function(lambda x, ids: x.narrow(0, 0, len(ids))[ids])
    shapes = (({0: N}, {0: Dim("m", min=1, max=9)}),)
    with pytest.warns(SizeLimitWarning):
        saved(model, (torch.ones(5), torch.tensor([0, 1])), shapes, tmp_path / "m")
    data = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for folder in (Path(__file__).parents[2], tmp_path, Path(tf.__file__).parent):
        assert bytes(folder) not in data


@torch.no_grad()
def test_methods_share_the_weights_and_the_names_of_the_state(tmp_path):
    model, x = Counts(), torch.randn(7, 4)
    export_methods(model, examples(model), dynamic_shapes=shapes(model)).save(tmp_path / "net")
    assert (
        not CliRunner()
        .invoke(main, ["convert", f"{tmp_path}/net", "-o", f"{tmp_path}/m.savedmodel"])
        .exit_code
    )
    loaded = tf.saved_model.load(str(tmp_path / "m.savedmodel"))
    assert len(loaded.weights) == 2
    state = loaded.signatures["initial_state"]()
    for name in ("step", "peek", "reset", "peek", "step"):
        signature, args = loaded.signatures[name], () if name == "reset" else (x,)
        given = {**state, "x": tf.constant(x.numpy())}
        found = signature(**{key: given[key] for key in signature.structured_input_signature[1]})
        state |= {key: found[f"{key}_updated"] for key in state if f"{key}_updated" in found}
        if (wanted := getattr(model, name)(*args)) is not None:
            np.testing.assert_allclose(found["output"], wanted, atol=1e-5)
