"""`run` and `--sample` on pictures and texts, for an artifact that has a task."""

import base64
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from hlo_export.cli import arrays, summary
from hlo_export.cli.console import progress
from hlo_export.errors import ExportError, FormatError
from hlo_export.interface.formats import Format, suffix_of, user_path
from hlo_export.interface.task import EMBEDDING
from hlo_export.tasks import drawing, feeding, media
from hlo_export.tasks.answers import Answer, outputs_and_answer


def text_of(word: str) -> str:
    """The word itself, unless it is `-` for standard input, or names a .txt file."""
    if word == "-":
        return media.decoded(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    is_file = os.path.isfile(os.path.expanduser(word))
    if suffix_of(word) == ".txt" and (is_file or len(word.split()) == 1):
        return media.text(user_path(word)).removesuffix("\n")
    if is_file and suffix_of(word) in (*media.PICTURE_SUFFIXES, *media.SOUND_SUFFIXES):
        raise ExportError(f"this model takes a text, which {word} is not")
    return word


def run(
    artifact: Any,
    words: Sequence[str],
    output: Path | None,
    kind: Format | None,
    as_json: bool,
    **options: Any,
) -> None:
    task = feeding.task_of(artifact)
    if not words:
        raise ExportError(f"give {'a picture' if task.takes_pictures else 'a text'} to run on")
    if output and len(words) > 1:
        raise ExportError(f"--output is for one input, but there are {len(words)}")
    if kind in drawing.PICTURES and not task.takes_pictures:
        raise ExportError(f"{task.name} has nothing to draw; name a .npz file, or use --json")
    answers = []
    for word in words:
        with progress("Running"):
            outputs, answer = outputs_and_answer(
                artifact, word if task.takes_pictures else text_of(word), **options
            )
        answers.append(answer)
        if output and kind in drawing.PICTURES:
            drawing.draw(media.picture(word), answer, output, kind)
        elif output:
            arrays.write_outputs(output, arrays.named_outputs(artifact.signature, outputs))
        if as_json:
            continue
        lines = [arrays.preview(EMBEDDING, outputs[0][0])] if task.name == EMBEDDING else _lines(answer)
        if len(words) > 1:
            lines = [f"{word}:", *(f"  {line}" for line in lines)]
        click.echo("\n".join(map(summary.printable, lines)))
    if as_json:
        click.echo(json.dumps(answers if len(words) > 1 else answers[0], indent=2, default=_as_png))


def _lines(answer: Answer) -> list[str]:
    lines = []
    for each in answer:
        if "mask" in each:
            lines.append(f"{np.mean(np.asarray(each['mask']) > 0):6.1%}  {each['label']}")
        elif "box" in each:
            corners = "({xmin}, {ymin}) to ({xmax}, {ymax})".format(**each["box"])
            lines.append(f"{each['score']:.3f}  {each['label']}  {corners}")
        elif "entity" in each:
            lines.append("{score:.3f}  {entity}  {word}  [{start}:{end}]".format(**each))
        else:
            lines.append(f"{each['score']:.3f}  {each['label']}")
    return lines or ["nothing found"]


def _as_png(mask: Any) -> str:
    mask.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def sample_files(path: Path, program: Any) -> list[Path]:
    """Return the file itself, or those in a folder and its subfolders that the program can take."""
    folder, task = user_path(path), program.signature.task
    if not folder.is_dir():
        return [path]
    if task:
        own = media.PICTURE_SUFFIXES if task.takes_pictures else [".txt"]
    else:
        own = [*media.PICTURE_SUFFIXES, *media.SOUND_SUFFIXES]
    found = [
        file
        for file in sorted(folder.rglob("*"))
        if suffix_of(file) in (*own, *arrays.SUFFIXES)
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)  # as macOS leaves them
    ]
    if not found:
        raise FormatError(f"{path} holds no samples: no file ends with {', '.join([*own, *arrays.SUFFIXES])}")
    return found


def sample_inputs(path: Path, program: Any) -> list[list[np.ndarray]]:
    """Return the inputs of the calls in one file. A text file has a call on each line."""
    signature = program.signature
    if not signature.task or arrays.names_arrays(str(path)):
        return [arrays.read_inputs(signature, [str(path)])]
    if signature.task.takes_pictures:
        return [[feeding.frame(signature, media.picture(path), path)]]
    tokenizer = feeding.tokenizer_of(program)
    lines = [line for line in media.text(user_path(path)).split("\n") if line.strip()]
    if not lines:
        raise FormatError(f"{path} holds no text")
    return [feeding.tokens(signature, feeding.encoded(tokenizer, line)) for line in lines]
