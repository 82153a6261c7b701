"""The tokenizer or processor that an artifact for generation carries."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hlo_export.errors import ExportError
from hlo_export.generation.contract import Notes
from lowering.library.extras import optional

_NEIGHBOURS = 8  # tokens that a text stream keeps


def files_of(processor: Any, model: Any) -> dict[str, bytes]:
    backend = getattr(getattr(processor, "tokenizer", processor), "backend_tokenizer", None)
    if backend:  # an app that reads tokenizer.json would obey what the last call left there
        backend.no_truncation()
        backend.no_padding()
    with tempfile.TemporaryDirectory() as temporary:
        processor.save_pretrained(temporary)
        model.generation_config.to_json_file(Path(temporary) / "generation_config.json")
        return {file.name: file.read_bytes() for file in sorted(Path(temporary).iterdir()) if file.is_file()}


def processor_in(notes: Notes, auto_class: str) -> Any:
    if not notes.files:
        raise ExportError(
            "this artifact has no tokenizer\n  fix: write it with hlo-export export --task generation"
        )
    return _loaded(tuple(notes.contents().items()), auto_class)


@functools.lru_cache(maxsize=1)  # loading takes longer than a short answer
def _loaded(files: tuple[tuple[str, bytes], ...], auto_class: str) -> Any:
    kind = getattr(optional("transformers", "generation"), auto_class)
    with tempfile.TemporaryDirectory() as temporary:
        for name, data in files:
            (Path(temporary) / Path(name).name).write_bytes(data)
        return kind.from_pretrained(temporary, trust_remote_code=False, local_files_only=True)


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Passes on the text of tokens. That depends on their neighbours, and may be half a character."""

    def __init__(self, decode: Callable[[list[int]], str], write: Callable[[str], Any]) -> None:
        self._decode, self._write = decode, write
        self._tokens, self._written = list[int](), 0

    def __call__(self, token: int) -> None:
        self._tokens.append(token)
        self._pass_on((text := self._decode(self._tokens)).rstrip("\ufffd"))
        if len(self._tokens) > 8 * _NEIGHBOURS and not text.endswith("\ufffd"):
            self._forget()

    def _forget(self) -> None:
        """Or each token of an hour's speech would decode all before it."""
        last = self._tokens[-_NEIGHBOURS:]
        if (text := self._decode(last).lstrip()) and "\ufffd" not in text:
            self._tokens, self._written = last, len(text)

    def finish(self) -> None:
        self._pass_on(self._decode(self._tokens))

    def _pass_on(self, text: str) -> None:
        if new := text.lstrip()[self._written :]:
            self._write(new)
            self._written += len(new)
