"""From pictures and a question to the answer's text."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hlo_export.errors import ExportError, InputError
from hlo_export.generation import contract, packed
from hlo_export.generation import settings as known
from hlo_export.generation.decoding import generate, steps_of
from hlo_export.generation.pictures import prompts
from hlo_export.tasks import media

_WITHOUT_START = ("DonutProcessor", "NougatProcessor")  # transformers puts no token before their prompts


def ask(
    artifact: Any,
    question: str = "",
    *,
    image: Any = (),
    raw: bool = False,
    max_new_tokens: int | None = None,
    stream: Callable[[str], Any] | None = None,
    **settings: Any,
) -> str:
    """Return what a model that reads pictures says about them. The artifact carries its processor.

    Args:
        artifact: the programs from `export_for_generation`, the `TFLiteModel` made from them, or a path.
        question: it follows the pictures. A model that only captions or reads takes it as its answer's start.
        image: a path, an image of Pillow's, or uint8 pixels of shape (height, width, 3). Or a list of them.
        raw: leave out the chat template.
        max_new_tokens: by default the checkpoint's limit, or up to 256.
        stream: called with each piece of the text.
        settings: as for `generate`, such as temperature or seed.
    """
    steps = steps_of(artifact)
    if not prompts.sees(steps):
        raise ExportError("this artifact takes no pictures")
    if not isinstance(question, str):
        raise InputError(
            f"the question must be a text, but is {type(question).__name__}; pass pictures as image="
        )
    pictures = list(map(media.picture, image if isinstance(image, list | tuple) else [image]))
    notes = contract.Notes.of(steps[contract.DECODE].signature)
    processor = packed.processor_in(notes, "AutoProcessor")
    try:
        prompt, source = _call(steps, notes, processor, question, pictures, raw)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"the model's processor does not take these pictures and this text: {error}"
        ) from error
    if len(prompt) >= notes.max_length:
        raise InputError(
            f"the pictures and the question take {len(prompt)} tokens, but max_length is {notes.max_length}\n"
            "  fix: export with a larger max_length, or pass fewer or smaller pictures"
        )
    if max_new_tokens is None:
        max_new_tokens = known.usual_count(notes.settings, notes.max_length - len(prompt))
    text_of = functools.partial(packed.text_of, processor.tokenizer)
    pieces = packed.TextStream(text_of, stream) if stream else None
    settings.setdefault("stop", {*notes.stop, processor.tokenizer.eos_token_id} - {None})
    tokens = generate(steps, prompt, source=source, max_new_tokens=max_new_tokens, stream=pieces, **settings)
    if pieces:
        pieces.finish()
    return text_of(tokens[0].tolist())


def _call(
    steps: Any, notes: contract.Notes, processor: Any, question: str, pictures: Sequence[Any], raw: bool
) -> tuple[list[int], Mapping[str, Any] | None]:
    """Return the prompt and the source for `generate`."""
    reader = steps.get(contract.EMBED) or steps[contract.ENCODE]
    takes = reader.signature.ports.inputs
    if contract.ENCODE in steps and (len(pictures) != 1):
        raise InputError(f"this model reads one picture, but got {len(pictures)}")
    reads_text = contract.TOKENS in takes
    found = prompts.processed(processor if reads_text else processor.image_processor, question, pictures, raw)
    source = {name: x for name, x in found.items() if name in (*takes, "input_ids", "attention_mask")}
    if contract.EMBED in steps:
        return found["input_ids"][0].tolist(), source if pictures else None
    words = [] if reads_text else processor.tokenizer(question, add_special_tokens=False).input_ids
    if words and (type(processor).__name__ in _WITHOUT_START or words[:1] == notes.start):
        return words, source
    return [*notes.start, *words], source
