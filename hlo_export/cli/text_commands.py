"""`generate`: from text or speech to text, with the tokenizer that the artifact carries."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import hlo_export
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.cli.answers import text_of
from hlo_export.cli.console import progress
from hlo_export.errors import ExportError, FormatError
from hlo_export.generation import contract, packed, recordings
from hlo_export.generation.contract import Notes
from hlo_export.generation.decoding import steps_of
from hlo_export.generation.pictures import prompts
from hlo_export.generation.settings import usual_count
from hlo_export.tasks.media import PICTURE_SUFFIXES


def generate(
    artifact: Path,
    prompt: str | None,
    images: Sequence[Path],
    max_new_tokens: int | None,
    raw: bool,
    **options: Any,
) -> None:
    if prompt is None and not images:
        raise click.UsageError("Missing argument 'PROMPT'.")
    if artifact.suffix.lower() == ".litertlm":
        raise ExportError(f"LiteRT-LM runs such a file: litert-lm run {artifact}")
    with progress("Loading"):
        steps = steps_of(artifact)
    given = {name: value for name, value in options.items() if value is not None}
    prompt = prompt or ""
    if recordings.hears(steps) and not images:
        _transcribe(steps, prompt, True, max_new_tokens=max_new_tokens, **given)
    elif given.pop("return_timestamps", False):
        raise ExportError("--timestamps is for speech")
    elif images or prompts.sees(steps):
        if contract.ENCODE in steps and not images:  # the one argument is then the picture
            prompt, images = "", [Path(prompt)]
        hlo_export.ask(
            steps, prompt, image=images, raw=raw, max_new_tokens=max_new_tokens, stream=_print, **given
        )
        click.echo()
    else:
        _generate(steps, prompt, True, max_new_tokens, raw, **given)


def is_for_generation(artifact: Any) -> bool:
    if isinstance(artifact, TFLiteModel):
        return any(signature.generation for signature in artifact.signatures.values())
    return isinstance(artifact, Mapping) and any(each.signature.generation for each in artifact.values())


def answer(artifact: Any, words: Sequence[str], as_json: bool) -> None:
    """`run` on a text, a sound or pictures. Like transformers' pipeline, it continues a text as it is."""
    steps = steps_of(artifact)
    images = [
        word
        for word in words
        if prompts.sees(steps) and Path(word).suffix.lower() in PICTURE_SUFFIXES and os.path.isfile(word)
    ]
    words = [word for word in words if word not in images]
    if len(words) > 1 or not (words or images):
        raise ExportError("give one sound file, or one text in quotes")
    result: Any
    if images or (prompts.sees(steps) and contract.ENCODE in steps):
        question = text_of(words[0]) if words and images else ""
        text = hlo_export.ask(steps, question, image=images or words, stream=None if as_json else _print)
        result = [{"generated_text": text}]
        if not as_json:
            click.echo()
    elif recordings.hears(steps):
        result = _transcribe(steps, words[0], not as_json)
    else:
        text = _generate(steps, prompt := text_of(words[0]), not as_json, raw=True)
        result = [{"generated_text": text if contract.ENCODE in steps else prompt + text}]
    if as_json:
        click.echo(json.dumps(result, indent=2))


def _print(text: str) -> None:
    click.echo(text, nl=False)


def _transcribe(steps: Any, path: str, prints: bool, **options: Any) -> dict[str, Any]:
    if not os.path.isfile(os.path.expanduser(path)):
        raise FormatError(f"this model transcribes a sound file, and {path} is none")
    streams = prints and not options.get("return_timestamps")
    result = hlo_export.transcribe(steps, path, stream=_print if streams else None, **options)
    if streams:
        click.echo()
    for chunk in result.get("chunks", ()):
        start, end = chunk["timestamp"]
        click.echo(f"{start:7.2f} {end:7.2f}  {chunk['text'].strip()}")
    return result


def _generate(
    steps: Any, prompt: str, prints: bool, count: int | None = None, raw: bool = False, **settings: Any
) -> str:
    notes = Notes.of(steps[contract.DECODE].signature)
    with progress("Loading"):
        tokenizer = packed.processor_in(notes, "AutoTokenizer")
    if contract.ENCODE in steps:
        call = {"prompt": notes.start, "source": tokenizer(prompt).input_ids}
    elif raw or not tokenizer.chat_template:
        call = {"prompt": tokenizer(prompt).input_ids}
    else:
        call = {"prompt": _chat(tokenizer, prompt)}
    if count is None:
        count = usual_count(notes.settings, notes.max_length - len(call["prompt"]))
    decode, stop = (
        functools.partial(packed.text_of, tokenizer),
        {*notes.stop, tokenizer.eos_token_id} - {None},
    )
    printer = packed.TextStream(decode, _print) if prints else None
    tokens = hlo_export.generate(steps, **call, max_new_tokens=count, stop=stop, stream=printer, **settings)
    if printer:
        printer.finish()
        click.echo()
    return decode(tokens[0].tolist())


def _chat(tokenizer: Any, question: str) -> list[int]:
    def rendered(content: Any) -> str:
        messages = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    # The template of a model that also sees may pass over a content that is not in parts.
    takes_strings = rendered("a") != rendered("b")
    text = rendered(question if takes_strings else [{"type": "text", "text": question}])
    return tokenizer(text, add_special_tokens=False).input_ids
