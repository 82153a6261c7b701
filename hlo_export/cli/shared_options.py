"""The options that several commands have."""

from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
_MODES = """dynamic_int8 dynamic_int4 dynamic_int4_per_channel weight_only_int8 weight_only_int4
int8 int16 float16""".split()


def one_of(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


traceback = click.option("--traceback", is_flag=True, help="Show the traceback of an error.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
kept = click.option(
    "--output",
    "kept",
    multiple=True,
    metavar="NAME",
    help="Keep only this result of the model, and drop the work for the others. Repeat it to keep several. "
    "Without -o, it stands for -o.",
)
signature = click.option(
    "--signature",
    "--method",
    metavar="NAME",
    help="Which of the artifact's methods to run.  [default: the first]",
)
model_class = click.option(
    "--model-class",
    metavar="NAME",
    help="The transformers class to load, such as AutoModel.  [default: the checkpoint's]",
)
weights = click.option(
    "--weights",
    metavar="NAME",
    help="A checkpoint of torchvision or timm, or none for random weights.  [default: the library's]",
)
verify = click.option(
    "--verify", is_flag=True, help="Compare the result with its source at several sizes, before saving it."
)
accelerator = click.option(
    "--accelerator",
    type=one_of("cpu", "gpu"),
    default="cpu",
    show_default=True,
    help="What runs a .tflite file on this machine.",
)

_CONVERSION = (
    click.option(
        "--target",
        type=one_of("cpu", "gpu", "web", "integer", "mediapipe"),
        help="Where the file will run. cpu suits most apps, web is LiteRT.js, and integer is an NPU or a "
        "microcontroller.  [default: cpu]",
    ),
    click.option(
        "--bucket",
        "buckets",
        multiple=True,
        metavar="NAME=SIZES",
        help="For gpu, web and integer, which need fixed sizes: those to store for a Dim, as tokens=32,128. "
        "An input is padded to the smallest that fits.",
    ),
    click.option(
        "--quantize",
        type=one_of(*_MODES),
        metavar="MODE",
        help=f"Store the weights in fewer bits: {', '.join(_MODES)}. Try dynamic_int8 first.",
    ),
    click.option(
        "--sample",
        "samples",
        multiple=True,
        type=PATH,
        help="A real input, on which to tune and measure --quantize: a .npz file with one call's arrays, a "
        "picture, a file of texts, or a folder of those. Repeat it for more.",
    ),
    click.option(
        "--keep-float",
        multiple=True,
        metavar="LAYER",
        help="A layer that --quantize leaves alone, by its name in the model, as head or 'blocks.*.norm'.",
    ),
    click.option(
        "--integer-io",
        multiple=True,
        metavar="[NAME=]DTYPE[:SCALE:ZERO]",
        help="Take and return integers in place of floats: uint8 for all, or image=uint8:1/255:0 for one.",
    ),
    click.option(
        "--channels-last",
        is_flag=True,
        help="Take and return images as (batch, height, width, channels), as a camera gives them.",
    ),
    click.option(
        "--winograd/--no-winograd",
        default=None,
        help="--winograd makes 3x3 convolutions faster than the default, and less exact. --no-winograd "
        "makes them slower, in a smaller file.",
    ),
    click.option(
        "--repack-cache/--no-repack-cache",
        default=None,
        help="--no-repack-cache reads a language model's key-value cache in place. That is faster on some "
        "CPUs and slower on others.",
    ),
    click.option(
        "--state",
        type=one_of("explicit", "variables"),
        help="For a model that changes its buffers. With explicit, each call takes and returns them. With "
        "variables, LiteRT keeps them.  [default: explicit]",
    ),
    click.option("--narrow-64bit", is_flag=True, help="Use int32 and float32 in place of int64 and float64."),
    click.option(
        "--fixed-size/--no-fixed-size",
        default=None,
        help="Pad a result whose length varies, such as a list of detections, and add its count.  "
        "[default: where the length has a bound]",
    ),
)


def conversion(declaration: Any) -> Any:
    """Add the options of `to_tflite`."""
    for option in reversed(_CONVERSION):
        option(declaration)
    return declaration
