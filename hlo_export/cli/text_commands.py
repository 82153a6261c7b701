"""`generate`: from text or speech to text, with the tokenizer that the artifact carries."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import hlo_export
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.cli.answers import text_of
from hlo_export.cli.console import progress
from hlo_export.errors import ExportError, FormatError
from hlo_export.generation import contract
from hlo_export.generation.contract import Notes
from hlo_export.generation.decoding import steps_of
from hlo_export.tasks import media
from lowering.ir import dtypes
from lowering.library.extras import optional

_USUAL_COUNT = 256  # new tokens


def generate(artifact: Path, prompt: str, max_new_tokens: int | None, raw: bool, **options: Any) -> None:
    if artifact.suffix.lower() == ".litertlm":
        raise ExportError(f"LiteRT-LM runs such a file: litert-lm run {artifact}")
    with progress("Loading"):
        steps = steps_of(artifact)
    given = {name: value for name, value in options.items() if value is not None}
    _generate(steps, prompt, _Printer, max_new_tokens, raw, **given)


def is_for_generation(artifact: Any) -> bool:
    if isinstance(artifact, TFLiteModel):
        return any(signature.generation for signature in artifact.signatures.values())
    return isinstance(artifact, Mapping) and any(each.signature.generation for each in artifact.values())


def answer(artifact: Any, words: Sequence[str], as_json: bool) -> None:
    """`run` on a text or a sound. Like transformers' pipeline, it applies no chat template."""
    if len(words) != 1:
        raise ExportError("give one sound file, or one text in quotes")
    steps = steps_of(artifact)
    prompt = words[0] if _hears(steps) else text_of(words[0])
    text = _generate(steps, prompt, _Collector if as_json else _Printer, raw=True)
    if as_json and _hears(steps):
        click.echo(json.dumps({"text": text}, indent=2))
    elif as_json:
        whole = text if contract.ENCODE in steps else prompt + text
        click.echo(json.dumps([{"generated_text": whole}], indent=2))


def _hears(steps: Any) -> bool:
    encode = steps.get(contract.ENCODE)
    return encode is not None and dtypes.is_float(encode.signature.inputs[0].element)


def _generate(
    steps: Any,
    prompt: str,
    receiver: "type[_Collector]",
    max_new_tokens: int | None = None,
    raw: bool = False,
    **settings: Any,
) -> str:
    notes, encode, hears = (
        Notes.of(steps[contract.DECODE].signature),
        steps.get(contract.ENCODE),
        _hears(steps),
    )
    with progress("Loading"):
        processor = _processor(notes, hears)
    tokenizer = processor.tokenizer if hears else processor
    calls: Iterable[dict[str, Any]]
    if hears:
        calls = ({"prompt": None, "source": each} for each in _windows(processor, Path(prompt).expanduser()))
    elif encode:
        calls = [{"prompt": notes.start, "source": tokenizer(prompt).input_ids}]
    elif raw or not tokenizer.chat_template:
        calls = [{"prompt": tokenizer(prompt).input_ids}]
    else:
        calls = [{"prompt": _chat(tokenizer, prompt)}]
    printer, stop = receiver(tokenizer), {*notes.stop, tokenizer.eos_token_id} - {None}
    has_limit = hears or notes.settings.keys() & {"max_length", "max_new_tokens"}
    for call in calls:
        count = max_new_tokens
        if count is None and not has_limit:
            count = min(max(notes.max_length - len(call["prompt"]), 1), _USUAL_COUNT)
        hlo_export.generate(steps, **call, max_new_tokens=count, stop=stop, stream=printer, **settings)
    return printer.finish()


def _chat(tokenizer: Any, question: str) -> list[int]:
    def rendered(content: Any) -> str:
        messages = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    # The template of a model that also sees may pass over a content that is not in parts.
    takes_strings = rendered("a") != rendered("b")
    text = rendered(question if takes_strings else [{"type": "text", "text": question}])
    return tokenizer(text, add_special_tokens=False).input_ids


def _processor(notes: Notes, hears: bool) -> Any:
    if not notes.files:
        raise ExportError(
            "this artifact has no tokenizer\n  fix: write it with hlo-export export --task generation"
        )
    transformers = optional("transformers", "generation")
    with tempfile.TemporaryDirectory() as temporary:
        for name, data in notes.contents().items():
            (Path(temporary) / Path(name).name).write_bytes(data)
        kind = transformers.AutoProcessor if hears else transformers.AutoTokenizer
        return kind.from_pretrained(temporary, trust_remote_code=False, local_files_only=True)


class _Collector:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._tokens = tokenizer, list[int]()

    def _text(self) -> str:
        return self._tokenizer.decode(
            self._tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def __call__(self, token: int) -> None:
        self._tokens.append(token)

    def finish(self) -> str:
        return self._text()


class _Printer(_Collector):
    """A token's text depends on its neighbours, and may be half a character."""

    _shown = 0

    def __call__(self, token: int) -> None:
        super().__call__(token)
        text = self._text().lstrip().rstrip("\ufffd")
        click.echo(text[self._shown :], nl=False)
        self._shown = max(self._shown, len(text))

    def finish(self) -> str:
        click.echo(self._text().lstrip()[self._shown :])
        return self._text()


def _windows(processor: Any, path: Path) -> Iterator[Any]:
    """The spectrogram of each of Whisper's windows of 30 s."""
    features = processor.feature_extractor
    if not os.path.isfile(path):
        raise FormatError(f"this model transcribes a sound file, and {path} is none")
    sound, _ = media.sound(path, features.sampling_rate)
    for start in range(0, len(sound), features.n_samples):
        window = sound[start : start + features.n_samples]
        yield features(window, sampling_rate=features.sampling_rate, return_tensors="np").input_features
