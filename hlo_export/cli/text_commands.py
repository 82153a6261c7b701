"""`generate`: from text or speech to text, with the tokenizer that the artifact carries."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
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


def generate(
    artifact: Path, prompt: str, max_new_tokens: int | None, raw: bool, language: str | None, **sampling: Any
) -> None:
    if artifact.suffix.lower() == ".litertlm":
        raise ExportError(f"LiteRT-LM runs such a file: litert-lm run {artifact}")
    with progress("Loading"):
        steps = steps_of(artifact)
    _generate(steps, prompt, _Printer, max_new_tokens, raw, language, **sampling)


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
    language: str | None = None,
    **sampling: Any,
) -> str:
    notes, encode, hears = (
        Notes.of(steps[contract.DECODE].signature),
        steps.get(contract.ENCODE),
        _hears(steps),
    )
    with progress("Loading"):
        processor = _processor(notes, hears)
    tokenizer = processor.tokenizer if hears else processor
    if hears:
        calls = _transcriptions(steps, notes, processor, Path(prompt).expanduser(), language)
    elif encode:
        calls = iter([{"prompt": notes.start, "source": tokenizer(prompt).input_ids}])
    elif raw or not tokenizer.chat_template:
        calls = iter([{"prompt": tokenizer(prompt).input_ids}])
    else:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
        calls = iter([{"prompt": chat["input_ids"]}])
    printer, stop = receiver(tokenizer), {*notes.stop, tokenizer.eos_token_id} - {None}
    for call in calls:
        room = max(notes.max_length - len(call["prompt"]), 1)
        count = min(room, _USUAL_COUNT) if max_new_tokens is None else max_new_tokens
        hlo_export.generate(steps, **call, max_new_tokens=count, stop=stop, stream=printer, **sampling)
    return printer.finish()


def _processor(notes: Notes, hears: bool) -> Any:
    if not notes.files:
        raise ExportError(
            "this artifact has no tokenizer\n  fix: write it with hlo-export export --task generation"
        )
    transformers = optional("transformers", "generation")
    with tempfile.TemporaryDirectory() as temporary:
        for name, text in notes.files.items():
            (Path(temporary) / Path(name).name).write_text(text, "utf-8")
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


def _transcriptions(
    steps: Any, notes: Notes, processor: Any, path: Path, language: str | None
) -> Iterator[dict[str, Any]]:
    """A call for each of Whisper's windows of 30 s."""
    settings, features = json.loads(notes.files["generation_config.json"]), processor.feature_extractor
    if not os.path.isfile(path):
        raise FormatError(f"this model transcribes a sound file, and {path} is none")
    sound, _ = media.sound(path, features.sampling_rate)
    languages = settings.get("lang_to_id") or {}
    token = languages.get(f"<|{(language or '').strip().lower()}|>")
    if language and languages and token is None:
        raise ExportError(f"--language must be a code such as en or de, but is {language!r}")
    for start in range(0, len(sound), features.n_samples):
        window = sound[start : start + features.n_samples]
        source = features(window, sampling_rate=features.sampling_rate, return_tensors="np").input_features
        if languages and token is None:
            others = set(range(steps[contract.DECODE].signature.outputs[-1].shape[-1])) - {
                *languages.values()
            }
            token = hlo_export.generate(
                steps, notes.start, source=source, max_new_tokens=1, suppress=others
            ).item()
        task = [token, settings["task_to_id"]["transcribe"]] if languages else []
        prompt = [*notes.start, *task, settings["no_timestamps_token_id"]]
        yield {"prompt": prompt, "source": source, "suppress": settings.get("suppress_tokens") or ()}
