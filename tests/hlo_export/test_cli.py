import json
import os
import pty
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.export import Dim

from hlo_export import FormatError, export_to_stablehlo
from hlo_export.cli import main
from hlo_export.cli.shapes import parse_inputs
from tests.harness import Function
from tests.harness.gpu import needs_gpu

NETS = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.MaxPool2d(2))
def other():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.AvgPool2d(2))
"""
SHAPES = [
    "--shape",
    "input = batch, 3, 2*h, 2*N : Float32",
    "--dim",
    "batch=1:4",
    "--dim",
    " h = 1 : 8",
    "--dim",
    "N=:8",
]


def run(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("café au lait")
    (folder / "nets.py").write_text(NETS)
    np.save(folder / "an image.npy", np.random.default_rng(0).normal(size=(1, 3, 6, 4)))
    run("export", folder / "nets.py:build", "-o", folder / "net", *SHAPES)
    run("convert", folder / "net", "-o", folder / "net.tflite")
    return folder


@pytest.mark.parametrize("artifact", ["net", "net.tflite"])
def test_inspect_run_and_verify(folder, artifact):
    text = run("inspect", folder / artifact)
    assert "input: float32[batch, 3, 2*h, 2*N]" in text and "1 <= batch <= 4" in text
    assert ("XNNPACK partitions" if artifact == "net.tflite" else "weights: 2 tensors, 8 elements") in text
    assert {"name": "h", "min": 1, "max": 8} in json.loads(run("inspect", folder / artifact, "--json"))[
        "dims"
    ]

    assert "output: float32[1, 2, 3, 2]" in run(
        "run", folder / artifact, folder / "an image.npy", "-o", folder / "out.npz"
    )
    scope = {}
    exec(NETS, scope)
    torch.manual_seed(0)
    wanted = scope["build"]()(torch.from_numpy(np.load(folder / "an image.npy")).float()).detach()
    np.testing.assert_allclose(np.load(folder / "out.npz")["output"], wanted, atol=1e-6)

    assert json.loads(run("verify", folder / artifact, folder / "nets.py:build", "--json"))["ok"]
    assert "MISMATCH" in run("verify", folder / artifact, folder / "nets.py:other", status=1)


def test_a_static_quantised_file(folder):
    options = [
        "--dim",
        "batch=1",
        "--dim",
        "h=3",
        "--dim",
        "N=2",
        "--quantize",
        "INT8",
        "--sample",
        folder / "an image.npy",
    ]
    assert "relative error" in run("convert", folder / "net", "-o", folder / "small.tflite", *options)
    assert "float32[1, 3, 6, 4]" in run("inspect", folder / "small.tflite")


def test_a_pt2_file(tmp_path):
    exported = torch.export.export(
        torch.nn.Bilinear(2, 2, 1), (torch.ones(3, 2), torch.ones(3, 2)), dynamic_shapes=({0: Dim("n")},) * 2
    )
    torch.export.save(exported, tmp_path / "a.pt2")
    assert "ok" in run("export", tmp_path / "a.pt2", "-o", tmp_path / "a.mlirbc", "--verify")
    np.savez(tmp_path / "in.npz", input2=np.ones((5, 2)), input1=np.ones((5, 2), ">f4"))
    assert "float32[5, 1]" in run("run", tmp_path / "a.mlirbc", tmp_path / "in.npz")
    (tmp_path / "a.pt2").write_bytes((tmp_path / "a.pt2").read_bytes()[:-99])
    assert "not a readable file" in run("export", tmp_path / "a.pt2", "-o", tmp_path / "b", status=1)


def test_a_hugging_face_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=30, **sizes)).save_pretrained(tmp_path / "bert")
    shapes = [
        "--shape",
        "input_ids=1,tokens",
        "--shape",
        "attention_mask=1,tokens:LONG",
        "--dim",
        "tokens=1:9",
    ]
    assert "MISMATCH" not in run(
        "export", tmp_path / "bert", "-o", tmp_path / "bert.tflite", *shapes, "--verify"
    )
    assert "last_hidden_state: float32[1, tokens, 8]" in run("inspect", tmp_path / "bert.tflite")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "nothing"], "does not exist"),
        (["inspect", "nets.py"], "not StableHLO bytecode"),
        (["run", "net"], "needs input: float32"),
        (["run", "net", "nets.py"], "not a whole .npy"),
        (["run", "net", "pickled.npy"], "not a whole .npy"),
        (["run", "net", "huge.npy"], "too large for float32"),
        (["run", "net", "image=an image.npy"], "is not one of input"),
        (["convert", "net.tflite", "-o", "x"], "already"),
        (["export", "nets:missing", "-o", "x"], "cannot load"),
        (["export", "nets:build", "-o", "x"], "give a --shape"),
        (["export", "nets:build", "-o", "x", "--shape", "image=1"], "forward takes input"),
        (["export", "nets:build", "-o", "x", "--shape", "input=1,4,h,8"], "the model fails"),
        (["export", "nets:build", "-o", ".", *SHAPES], "not a bundle"),
    ],
)
def test_errors_are_short(folder, monkeypatch, args, message):
    monkeypatch.chdir(folder)
    np.save("pickled.npy", np.array([{}]))
    np.save("huge.npy", np.full((1, 3, 2, 2), 1e300))
    output = run(*args, status=1)
    assert message in output and len(output.splitlines()) <= 5


def test_the_traceback_is_behind_a_flag():
    for args in (["--traceback", "inspect", "nothing"], ["inspect", "nothing", "--traceback"]):
        assert isinstance(CliRunner().invoke(main, args).exception, FormatError)


@pytest.mark.parametrize("text", ["x=2*h+1,3:i64", " x = (2 * h + 1, 3) : torch.Long ", "x=[1+h*2,3,]:INT64"])
def test_spellings_of_a_shape(text):
    (typed,) = parse_inputs([text], ["h=1:5"]).values()
    assert (typed.axes[0].min, typed.axes[0].max, typed.axes[1], typed.dtype) == (3, 11, 3, torch.int64)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ("x", "h=1:5"),
        ("x=h*h", "h=1:5"),
        ("x=-2,h", "h=1:5"),
        ("x=h:floaty", "h=1:5"),
        ("x=h", "h=5:1"),
        ("x=h", "h=5"),
        ("x=h", "w=1:5"),
    ],
)
def test_bad_shapes(shape, dim):
    with pytest.raises(FormatError):
        parse_inputs([shape], [dim])


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_help_has_examples_and_imports_nothing_heavy(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hlo_export", *command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Examples:" in result.stdout
    assert not {"torch", "jax", "numpy", "sympy"} & {line.split()[-1] for line in result.stderr.splitlines()}


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_a_pipe_is_quiet(folder):
    command = [sys.executable, "-m", "hlo_export", "run", folder / "net.tflite", folder / "an image.npy"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)  # or else reading an empty screen would wait forever
    assert b"Running" in os.read(screen, 4096)


def test_a_command_leaves_the_environment_as_it_was(folder, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    result = CliRunner().invoke(main, ["run", str(folder / "net.tflite"), str(folder / "an image.npy")])
    assert result.exit_code == 0 and "TQDM_DISABLE" not in os.environ


def test_a_missing_extra_names_its_install_command(folder):
    hide = "import sys; sys.modules['ai_edge_litert'] = None; from hlo_export.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", hide, "convert", folder / "net", "-o", folder / "x"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "hlo-export[tflite]" in result.stderr


@pytest.mark.parametrize(
    ("text", "axes"),
    [
        ("None,3,None,None", "? 3 ? ?"),
        ("(-1, 3, ?, none)", "? 3 ? ?"),
        ("Nx3x224x224", "N 3 224 224"),
        ("1X3xHxW", "1 3 H W"),
        ("?x-1xNonex8", "? ? ? 8"),
        ("batch x 3 \N{MULTIPLICATION SIGN} 2*h", "batch 3 2*x"),
        ("['batch_size', 128]", "batch_size 128"),
        ("max_length", "max_length"),
        ("boxes, x, index2", "boxes x index2"),
    ],
)
def test_shapes_as_users_of_onnx_and_keras_type_them(text, axes):
    typed = parse_inputs([f"x={text}"], [])["x"]
    assert [
        str(axis) if isinstance(axis, int) else getattr(axis, "__name__", "?") for axis in typed.axes
    ] == axes.split()


def test_a_free_axis_takes_a_range_by_its_place():
    (axis,) = parse_inputs(["image=None"], ["image_0=2:5"])["image"].axes
    assert (axis.min, axis.max) == (2, 5)


@pytest.mark.parametrize("text", ["tokensx768", "1,3,224x224", "3x", "1x3xmax_side"])
def test_an_x_that_may_be_part_of_a_name_is_ambiguous(text):
    with pytest.raises(FormatError, match="ambiguous"):
        parse_inputs([f"x={text}"], [])


def test_a_name_before_an_npz_file_counts(tmp_path):
    model = Function(lambda a, b: a - b)
    export_to_stablehlo(model, (torch.ones(1), torch.ones(1))).save(tmp_path / "minus")
    np.save(tmp_path / "five.npy", [5.0])
    np.savez(tmp_path / "one.npz", [1.0])
    np.savez(tmp_path / "two.npz", [1.0], [2.0])
    command = ["run", tmp_path / "minus", tmp_path / "five.npy"]
    assert run(*command, f"args_0={tmp_path}/one.npz").endswith("= -4\n")
    assert "ambiguous" in run(*command, f"args_0={tmp_path}/two.npz", status=1)


def test_a_head_is_never_made_up_or_dropped(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, max_position_embeddings=99, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "tuned")
    file = tmp_path / "tuned" / "config.json"
    file.write_text(file.read_text().replace("BertForSequenceClassification", "MyClassifier"))
    options = [
        "-o",
        tmp_path / "out",
        "--shape",
        "input_ids=None,None",
        "--shape",
        "attention_mask=None,None",
    ]
    head = ["--model-class", "BertForSequenceClassification"]
    assert "lacks classifier.bias, classifier.weight" in run(
        "export", tmp_path / "base", *options, *head, status=1
    )
    assert "drop classifier.bias, classifier.weight" in run("export", tmp_path / "tuned", *options, status=1)
    assert not (tmp_path / "out").exists()
    run("export", tmp_path / "tuned", *options, *head)
    assert "logits: float32[" in run("inspect", tmp_path / "out")


def test_export_suggests_a_command_that_works_and_takes_the_options_of_convert(folder):
    path = folder / "suggested.tflite"
    advice = run("export", folder / "nets.py:build", "-o", path, "--channels-last", "--fixed-size", status=1)
    run(*shlex.split(advice.splitlines()[-1])[1:])
    assert "input: float32[batch, height, width, 3]" in run("inspect", path)
    refusal = run("export", folder / "nets.py:build", "-o", folder / "x", "--quantize", "float16", status=1)
    assert "--quantize is for a .tflite file" in refusal


@needs_gpu
def test_a_file_for_the_gpu(folder):
    buckets = "--bucket", "h=2, 4", "--bucket", "batch=1"
    run("convert", folder / "net", "-o", (path := folder / "gpu.tflite"), "--target", "GPU", *buckets)
    assert "serving_default_1x4x16" in run("inspect", path)
    run("verify", path, folder / "nets.py:build", "--accelerator", "gpu")
    run("run", path, folder / "an image.npy", "--accelerator", "gpu")
    assert 'target="gpu"' in run("run", folder / "net.tflite", "x.npy", "--accelerator", "gpu", status=1)


@pytest.mark.parametrize("typed", ["input=uint8:1/255:0", " input = UInt8, 0.00392156863, 0 "])
def test_an_integer_input(folder, typed):
    run("convert", folder / "net", "-o", (path := folder / "bytes.tflite"), "--integer-io", typed)
    np.save(folder / "levels.npy", np.full((1, 3, 2, 2), 51, np.uint8))
    np.save(folder / "floats.npy", np.full((1, 3, 2, 2), 0.2, np.float32))
    for name, artifact in (("levels", path), ("floats", folder / "net")):
        run("run", artifact, folder / f"{name}.npy", "-o", folder / f"{name}-result.npy")
    np.testing.assert_allclose(
        *(np.load(folder / f"{name}-result.npy") for name in ("levels", "floats")), rtol=1e-5
    )


def test_another_producers_module_gets_names_and_bounds(tmp_path):
    (source := tmp_path / "double.mlir").write_text(
        "func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {\n"
        "%y = stablehlo.add %x, %x : tensor<?x?xf32>\nreturn %y : tensor<?x?xf32>\n}"
    )
    np.save(tmp_path / "x.npy", x := np.ones((4, 3), np.float32))
    name = json.loads(run("inspect", source, "--json"))["inputs"][0]["name"]
    flags = "--shape", f"{name}=rows,3", "--dim", "rows=2:4", "--no-winograd"
    run("convert", source, "-o", tmp_path / "double.tflite", *flags)
    assert "2 <= rows <= 4" in run("inspect", tmp_path / "double.tflite")
    for artifact in (source, tmp_path / "double.tflite"):
        run("run", artifact, tmp_path / "x.npy", "-o", tmp_path / "y.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 2 * x)
    assert "--no-winograd is for a .tflite" in run("convert", source, "-o", "a.savedmodel", *flags, status=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": None}, "config names no class, and BertModel would drop classifier.bias"),
        ({"architectures": ["BertModel"]}, "BertModel would drop classifier.bias"),
        ({"num_hidden_layers": 1}, "would drop bert.encoder.layer.1."),
        ({"auto_map": {"AutoModel": "nets.Mine"}}, "its own code, nets.Mine"),
        ({"auto_map": {"AutoTokenizer": ["words.Mine", None]}}, None),
    ],
)
def test_a_checkpoint_of_another_model_is_not_taken_for_the_stock_class(tmp_path, change, message):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **change}))
    export = "export", tmp_path, "-o", tmp_path / "out", "--shape", "input_ids=1,4"
    if message:
        assert message in run(*export, status=1)
        export += "--model-class", "BertForSequenceClassification"
    run(*export)
    assert "logits: float32[1, 2]" in run("inspect", tmp_path / "out")


def test_the_heads_of_pretraining_may_be_left_over(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=30, **sizes)).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace("BertForPreTraining", "BertForMaskedLM"))
    run("export", tmp_path, "-o", tmp_path / "out", "--shape", "input_ids=1,4")
    assert "logits: float32[1, 4, 30]" in run("inspect", tmp_path / "out")
