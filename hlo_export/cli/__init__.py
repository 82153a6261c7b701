"""The `hlo-export` command. This file only declares it, so that `--help` need not import torch."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hlo_export.cli.console import running

_QUANTIZATIONS = """dynamic_int8 dynamic_int4 dynamic_int4_per_channel weight_only_int8 weight_only_int4
int8 int16 float16""".split()
_TASKS = """image-classification object-detection image-segmentation text-classification token-classification
    generation embedding""".split()
_HOMES = {
    "export": "model_commands",
    "verify": "model_commands",
    "generate": "text_commands",
    "profile": "profiling",
}
_PATH = click.Path(path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hlo-export")
@click.option("--traceback", is_flag=True, help="Show the traceback of an error.")
def main(traceback: bool) -> None:
    """Export PyTorch models with dynamic shapes to StableHLO and TFLite.

    \b
    Examples:
      hlo-export export timm:resnet18 -o net.tflite --task image-classification
      hlo-export run net.tflite photo.jpg
      hlo-export export microsoft/resnet-50 -o resnet \\
          --shape "pixel_values=batch,3,32*h,32*w" --dim batch=1:8 --dim h=2:16 --dim w=2:16
      hlo-export convert resnet -o resnet.tflite --quantize dynamic_int8
      hlo-export inspect resnet.tflite
      hlo-export run resnet.tflite image.npy -o logits.npz
      hlo-export verify resnet microsoft/resnet-50
    """


def _command(declaration: Callable[..., None]) -> click.Command:
    """The work is done by the function of the same name in one of the modules of commands."""
    home = _HOMES.get(declaration.__name__, "file_commands")

    def run(traceback: bool, **options: Any) -> None:
        if "kept" in options:
            options["output"], options["kept"] = _destination(options["output"], options["kept"])
        with running(traceback or click.get_current_context().find_root().params["traceback"]):
            getattr(importlib.import_module(f"{__name__}.{home}"), declaration.__name__)(**options)

    click.option("--traceback", is_flag=True, help="Show the traceback of an error.")(declaration)
    command = main.command()(declaration)
    command.callback = run
    return command


def _destination(output: Path | None, kept: tuple[str, ...]) -> tuple[Path, tuple[str, ...]]:
    """Beside -o, --output names what to keep. Alone, it is the long form of -o."""
    if output is not None:
        return output, kept
    if len(kept) != 1:
        raise click.UsageError("Missing option '-o', for the file or folder to write.")
    return Path(kept[0]), ()


_kept = click.option(
    "--output",
    "kept",
    multiple=True,
    metavar="NAME",
    help="An output to keep; the others and their work are dropped. Without -o, it stands for -o.",
)
_model_class = click.option(
    "--model-class", metavar="NAME", help="The transformers class, such as AutoModel."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_verify = click.option("--verify", is_flag=True, help="Compare the result with its source at several sizes.")
_accelerator = click.option(
    "--accelerator",
    type=click.Choice(["cpu", "gpu"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="What runs a .tflite file.",
)
_weights = click.option(
    "--weights",
    metavar="NAME",
    help="A checkpoint of torchvision or timm, or none.  [default: the library's]",
)


def _conversion(declaration: Any) -> Any:
    options = [
        click.option(
            "--target",
            type=click.Choice(["cpu", "gpu", "web", "integer", "mediapipe"], case_sensitive=False),
            help="Where the file will run.  [default: cpu]",
        ),
        click.option(
            "--bucket",
            "buckets",
            multiple=True,
            metavar="NAME=SIZES",
            help="For gpu, web and integer: as tokens=32,128.",
        ),
        click.option("--quantize", type=click.Choice(_QUANTIZATIONS, case_sensitive=False)),
        click.option(
            "--sample",
            "samples",
            multiple=True,
            type=_PATH,
            help="To calibrate on: one call's arrays, a picture, a file of texts, or a folder.",
        ),
        click.option("--keep-float", multiple=True, metavar="LAYER", help="A layer to leave unquantised."),
        click.option(
            "--integer-io",
            multiple=True,
            metavar="[NAME=]DTYPE[:SCALE:ZERO]",
            help="Integers for float inputs and outputs: as uint8, or image=uint8:1/255:0.",
        ),
        click.option("--channels-last", is_flag=True, help="Take and return images as NHWC."),
        click.option(
            "--winograd/--no-winograd",
            default=None,
            help="Faster 3x3 layers, which are less exact; or slower ones, in a smaller file.",
        ),
        click.option(
            "--repack-cache/--no-repack-cache",
            default=None,
            help="Without it, a key-value cache is read in place, which is faster on some CPUs.",
        ),
        click.option(
            "--state",
            type=click.Choice(["explicit", "variables"], case_sensitive=False),
            help="Whether calls take and return the state, or LiteRT keeps it.  [default: explicit]",
        ),
        click.option("--narrow-64bit", is_flag=True, help="Use 32-bit types in place of 64-bit ones."),
        click.option(
            "--fixed-size/--no-fixed-size",
            default=None,
            help="Pad results such as detections, and add their counts.  [default: where they have a bound]",
        ),
    ]
    for option in reversed(options):
        option(declaration)
    return declaration


@_command
@click.argument("source")
@click.option(
    "-o",
    "output",
    type=_PATH,
    help="A bundle folder, a .savedmodel folder, or a .tflite, .litertlm, .mlirbc or .mlir file.",
)
@_kept
@click.option(
    "--method", "methods", multiple=True, metavar="NAME", help="A method to export.  [default: forward]"
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=SIZES[:DTYPE]",
    help="One input. METHOD.NAME is that of one method only.",
)
@click.option("--dim", "dims", multiple=True, metavar="NAME=MIN:MAX", help="A Dim's range.  [default: 1:]")
@click.option("--arg", "constants", multiple=True, metavar="NAME=VALUE", help="An input that is no tensor.")
@click.option("--trust-small-sizes", is_flag=True, help="Let a .pt2 file serve axes of size 0 and 1.")
@click.option("--dynamism", default="polymorphic", show_default=True,
              type=click.Choice(["polymorphic", "bounded", "padded"], case_sensitive=False))  # fmt: skip
@click.option(
    "--task",
    type=click.Choice(_TASKS, case_sensitive=False),
    metavar="TASK",
    help=f"In place of --shape, with the checkpoint's own processing: {', '.join(_TASKS)}.",
)
@click.option("--threshold", type=float, help="The score that a detection must pass.  [default: 0.5]")
@click.option(
    "--labels", type=_PATH, help="A text file with a class on each line, in place of the task's own."
)
@click.option("--max-length", type=click.IntRange(2), metavar="TOKENS", help="The longest text of a task.")
@click.option(
    "--prepared-text",
    is_flag=True,
    help="For embedding: you apply the checkpoint's default prompt and lower-casing before you tokenise.",
)
@click.option(
    "--chat-template", type=_PATH, help="For generation: a Jinja file, in place of the tokenizer's own."
)
@click.option("--text-only", is_flag=True, help="For generation: leave out the parts for pictures and sound.")
@click.option("--without-sound", is_flag=True, help="For generation: leave out a decoder's part for sound.")
@_model_class
@_weights
@_conversion
@_verify
def export() -> None:
    """Export a model to StableHLO or TFLite.

    SOURCE is a .pt2 file, a TorchScript file, module:callable, torchvision:NAME, timm:NAME, or a Hugging Face
    model id or folder. The first three can run code, so use only those that you trust. Without --shape,
    a checkpoint goes to a .tflite file for its own task; otherwise the command suggests shapes.
    The options of convert apply to a .tflite file.

    \b
    Examples:
      hlo-export export facebook/detr-resnet-50 -o detr.tflite --task object-detection
      hlo-export export timm:resnet18 -o net.tflite --task image-classification --target mediapipe
      hlo-export export model.pt2 -o model
      hlo-export export silero_vad.jit -o vad.tflite --shape x=1,512 --arg sr=16000
      hlo-export export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.litertlm --quantize dynamic_int8
      hlo-export export openai/whisper-tiny -o whisper.tflite --task generation
      hlo-export export timm:resnet18 -o net.tflite --quantize dynamic_int8 --channels-last
      hlo-export export nets:make_unet -o unet.tflite --shape "image=1,3,4*h,4*w" --dim h=2:64 --dim w=2:64
      hlo-export export nets:make_stream -o stream --method step --method reset --shape chunk=1,samples
      hlo-export export sentence-transformers/all-MiniLM-L6-v2 -o encoder --dim tokens=1:512 \\
          --shape input_ids=1,tokens:int64 --shape attention_mask=1,tokens:int64
    """


@_command
@click.argument("source", type=_PATH)
@click.option("-o", "output", type=_PATH, help="A .tflite file, or a .savedmodel folder.")
@_kept
@click.option("--shape", "shapes", multiple=True, metavar="NAME=SIZES", help="Name the axes of one input.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE|MIN:MAX", help="Fix a Dim, or bound it.")
@_conversion
@_verify
def convert() -> None:
    """Convert StableHLO to TFLite, or to a SavedModel.

    SOURCE is a bundle, bytecode, MLIR text, a serialised JAX export, or a folder that torch_xla saved.

    \b
    Examples:
      hlo-export convert model -o model.tflite
      hlo-export convert model -o model.tflite --quantize int8 --sample a.npz --sample b.npz
      hlo-export convert classifier -o classifier.tflite --quantize int8 --sample photos/
      hlo-export convert from_jax.mlir -o model.tflite --shape x=batch,t --dim t=1:512
      hlo-export convert model -o model.savedmodel
      hlo-export convert detr -o detr.tflite --output logits --output pred_boxes
      hlo-export convert model -o model.tflite --target gpu --bucket tokens=32,128
    """


@_command
@click.argument("artifact", type=_PATH)
@_json
def inspect() -> None:
    """Show an artifact's signature, Dims, ops, weights and delegation.

    \b
    Examples:
      hlo-export inspect model
      hlo-export inspect model.tflite --json
    """


@_command
@click.argument("artifact", type=_PATH)
@click.argument("inputs", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=_PATH,
    help="A .npz file for the outputs, a .npy file for a single one, or a .png or .jpg to draw the answer.",
)
@click.option("--signature", "--method", metavar="NAME", help="Which one to run.  [default: the first]")
@click.option("--state-file", type=_PATH, help="A .npz file that keeps the state from one run to the next.")
@click.option("--pair", metavar="TEXT", help="A second text, for a model that compares two.")
@click.option(
    "--top-k", type=click.IntRange(1), help="How many classes to give.  [default: 5, or 1 for a text]"
)
@click.option("--threshold", type=float, help="The score that a detection must pass.  [default: the file's]")
@click.option(
    "--rate", type=click.IntRange(1, 10**6), metavar="HZ", help="For a model that takes a sound's samples."
)
@_accelerator
@_json
def run() -> None:
    """Run an artifact on pictures, texts, a sound, or .npy or .npz files.

    One from export --task prints its answer, and with --json what transformers' pipeline returns. A text may
    also be a .txt file, or - for standard input.

    \b
    Examples:
      hlo-export run detr.tflite photo.jpg -o boxes.png
      hlo-export run sentiment.tflite "What a lovely film!" --json
      hlo-export run whisper.tflite speech.wav
      hlo-export run model image.npy -o outputs.npz
      hlo-export run model.tflite input_ids=ids.npy attention_mask=mask.npy
      hlo-export run model.tflite inputs.npz
      hlo-export run stream chunk.npy --method step --state-file state.npz
    """


@_command
@click.argument("artifact", type=_PATH)
@click.option("-o", "--output", required=True, type=_PATH, help="The folder to write them into.")
@click.option("--replace", is_flag=True, help="Overwrite files of the same names.")
def unpack() -> None:
    """Write out the labels and the tokenizer that an artifact carries.

    A file for the target integer with buckets also gives a file for each bucket, as tflite-micro needs.

    \b
    Examples:
      hlo-export unpack sentiment.tflite -o app/assets
    """


@_command
@click.argument("artifact", type=_PATH)
@click.argument("inputs", nargs=-1)
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="[default: the example's size]")
@click.option("--signature", "--method", metavar="NAME", help="Which one to run.  [default: the first]")
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True)
@click.option(
    "--runs", type=click.IntRange(1), default=10, show_default=True, help="Each time is the least of these."
)
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="The rows of each table.")
@_json
def profile() -> None:
    """Show a .tflite file's time by layer and line, and its peak memory.

    It runs on this machine's CPU, under LiteRT's profiler. Without INPUTS, it makes some up.

    \b
    Examples:
      hlo-export profile net.tflite --dim h=480 --dim w=640
      hlo-export profile classifier.tflite photo.jpg
      hlo-export profile encoder.tflite inputs.npz --threads 4 --json
    """


@_command
@click.argument("artifact", type=_PATH)
@click.argument("source")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Relative to an output's largest value.  [default: 1e-3]",
)
@_model_class
@_weights
@_accelerator
@_json
def verify() -> None:
    """Compare an artifact with PyTorch across its sizes.

    SOURCE is the model, as for export.

    \b
    Examples:
      hlo-export verify unet.tflite nets:make_unet
    """


@_command
@click.argument("artifact", type=_PATH)
@click.argument("prompt", required=False)
@click.option("--image", "images", type=_PATH, multiple=True, help="A picture that the prompt is about.")
@click.option("--max-new-tokens", type=click.IntRange(0), help="[default: the checkpoint's, or up to 256]")
@click.option("--temperature", type=float, help="Sample. At 0, take the likeliest token.")
@click.option("--top-k", type=int, help="Sample among this many tokens.")
@click.option("--top-p", type=float, help="Sample among the tokens that make up this probability.")
@click.option("--repetition-penalty", type=float, help="1 for none.")
@click.option("--seed", type=click.IntRange(0))
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option(
    "--language", metavar="CODE", help="Of the speech, as en.  [default: the checkpoint's, or detected]"
)
@click.option(
    "--task", type=click.Choice(["transcribe", "translate"], case_sensitive=False), help="For speech."
)
@click.option(
    "--timestamps", "return_timestamps", is_flag=True, help="Print each segment of speech with its times."
)
def generate() -> None:
    """Answer a prompt, describe a picture, or transcribe a sound file.

    ARTIFACT comes from export --task generation. The checkpoint's own settings apply, unless an option
    overrides them.

    \b
    Examples:
      hlo-export generate smol.tflite "Why is the sky blue?"
      hlo-export generate smolvlm.tflite "What is this?" --image photo.jpg
      hlo-export generate whisper.tflite speech.wav
    """
