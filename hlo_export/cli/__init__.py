"""The `hlo-export` command. This file only declares it, so that `--help` need not import torch."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hlo_export.cli import shared_options as shared
from hlo_export.cli.console import running
from hlo_export.cli.shared_options import PATH, one_of

_TASKS = """image-classification object-detection image-segmentation text-classification token-classification
    generation embedding""".split()
_HOMES = {
    "export": "model_commands",
    "verify": "model_commands",
    "generate": "text_commands",
    "profile": "profiling",
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hlo-export")
@shared.traceback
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

    shared.traceback(declaration)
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


@_command
@click.argument("source")
@click.option(
    "-o",
    "output",
    type=PATH,
    help="What to write: a .tflite, .litertlm, .mlirbc or .mlir file, or a .savedmodel folder. A name "
    "without a suffix gives a folder of StableHLO, called a bundle.",
)
@shared.kept
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="A method of the model to export. Repeat it for several.  [default: forward]",
)
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=SIZES[:DTYPE]",
    help="One input and its sizes, as image=1,3,height,width. A size with a name is a Dim, and can vary. "
    "METHOD.NAME is the input of one method only.",
)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=MIN:MAX",
    help="The range of a Dim, as height=32:1024.  [default: 1 and up]",
)
@click.option(
    "--arg",
    "constants",
    multiple=True,
    metavar="NAME=VALUE",
    help="Fix an input that is no tensor, as sr=16000.",
)
@click.option(
    "--trust-small-sizes",
    is_flag=True,
    help="Let a .pt2 file serve axes of size 0 and 1, which torch.export did not check.",
)
@click.option(
    "--dynamism",
    default="polymorphic",
    show_default=True,
    type=one_of("polymorphic", "bounded", "padded"),
    help="How the StableHLO holds sizes that vary. polymorphic is compiled for each size. bounded and "
    "padded are compiled once, and always do the work of the largest size.",
)
@click.option(
    "--task",
    type=one_of(*_TASKS),
    metavar="TASK",
    help="Put the checkpoint's own preprocessing and decoding into the artifact, in place of --shape: "
    f"{', '.join(_TASKS)}.",
)
@click.option("--threshold", type=float, help="The score that a detection must pass.  [default: 0.5]")
@click.option(
    "--labels", type=PATH, help="A text file with a class on each line, in place of the task's own."
)
@click.option(
    "--max-length",
    type=click.IntRange(2),
    metavar="TOKENS",
    help="The longest text that a task takes. For generation, that is a prompt with its answer.",
)
@click.option(
    "--prepared-text",
    is_flag=True,
    help="For embedding: you apply the checkpoint's default prompt and lower-casing before you tokenise.",
)
@click.option(
    "--chat-template", type=PATH, help="For generation: a Jinja file, in place of the tokenizer's own."
)
@click.option("--text-only", is_flag=True, help="For generation: leave out the parts for pictures and sound.")
@click.option("--without-sound", is_flag=True, help="For generation: leave out a decoder's part for sound.")
@shared.model_class
@shared.weights
@shared.conversion
@shared.verify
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
@click.argument("source", type=PATH)
@click.option("-o", "output", type=PATH, help="What to write: a .tflite file, or a .savedmodel folder.")
@shared.kept
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=SIZES",
    help="Name the axes of one input that vary, as x=batch,t. A size with a name is a Dim.",
)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE|MIN:MAX",
    help="Fix a Dim, as batch=1, or give its range, as t=1:512.",
)
@shared.conversion
@shared.verify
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
@click.argument("artifact", type=PATH)
@shared.as_json
def inspect() -> None:
    """Show what an artifact takes and returns, and what it is made of.

    \b
    Examples:
      hlo-export inspect model
      hlo-export inspect model.tflite --json
    """


@_command
@click.argument("artifact", type=PATH)
@click.argument("inputs", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="A .npz file for the outputs, a .npy file for a single one, or a .png or .jpg to draw the answer.",
)
@shared.signature
@click.option("--state-file", type=PATH, help="A .npz file that keeps the state from one run to the next.")
@click.option("--pair", metavar="TEXT", help="A second text, for a model that compares two.")
@click.option(
    "--top-k", type=click.IntRange(1), help="How many classes to give.  [default: 5, or 1 for a text]"
)
@click.option("--threshold", type=float, help="The score that a detection must pass.  [default: the file's]")
@click.option(
    "--rate", type=click.IntRange(1, 10**6), metavar="HZ", help="Resample a sound file to this rate."
)
@shared.accelerator
@shared.as_json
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
@click.argument("artifact", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The folder to write them into.")
@click.option("--replace", is_flag=True, help="Overwrite files of the same names.")
def unpack() -> None:
    """Write out the labels and the tokenizer that an artifact carries.

    A file for the target integer with buckets also gives a file for each bucket, as tflite-micro needs.

    \b
    Examples:
      hlo-export unpack sentiment.tflite -o app/assets
    """


@_command
@click.argument("artifact", type=PATH)
@click.argument("inputs", nargs=-1)
@click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=SIZE",
    help="The size of a Dim to measure at, as height=480.  [default: the example's]",
)
@shared.signature
@click.option(
    "--threads",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="How many threads run the file.",
)
@click.option(
    "--runs",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How often to run it. The best time counts.",
)
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, help="How many rows each table gets."
)
@shared.as_json
def profile() -> None:
    """Show a .tflite file's time by layer and line, and its peak memory.

    It runs on this machine's CPU, under LiteRT's profiler. Without INPUTS, it makes some up.

    \b
    Examples:
      hlo-export profile net.tflite --dim height=480 --dim width=640
      hlo-export profile classifier.tflite photo.jpg
      hlo-export profile encoder.tflite inputs.npz --threads 4 --json
    """


@_command
@click.argument("artifact", type=PATH)
@click.argument("source")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The largest error allowed, relative to an output's largest value.  [default: 1e-3, or more for a "
    "quantised file]",
)
@shared.model_class
@shared.weights
@shared.accelerator
@shared.as_json
def verify() -> None:
    """Compare an artifact with PyTorch across its sizes.

    SOURCE is the model, as for export.

    \b
    Examples:
      hlo-export verify unet.tflite nets:make_unet
    """


@_command
@click.argument("artifact", type=PATH)
@click.argument("prompt", required=False)
@click.option(
    "--image",
    "images",
    type=PATH,
    multiple=True,
    help="A picture that the prompt is about. Repeat it for several.",
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(0),
    help="The longest answer, in tokens.  [default: the checkpoint's, or up to 256]",
)
@click.option(
    "--temperature", type=float, help="How freely to pick tokens at random. 0 always takes the likeliest."
)
@click.option("--top-k", type=int, help="Pick at random among this many of the likeliest tokens.")
@click.option(
    "--top-p", type=float, help="Pick at random among the likeliest tokens that add up to this probability."
)
@click.option("--repetition-penalty", type=float, help="Above 1, tokens that came before are less likely.")
@click.option("--seed", type=click.IntRange(0), help="Make the random picks repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option(
    "--language", metavar="CODE", help="The spoken language, as en.  [default: the checkpoint's, or detected]"
)
@click.option(
    "--task",
    type=one_of("transcribe", "translate"),
    help="For speech: write it down as spoken, or in English.",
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
