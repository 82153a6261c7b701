"""From a question and its pictures to the inputs of the programs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.artifacts.artifact import Artifact
from hlo_export.errors import InputError
from hlo_export.generation.contract import (
    EMBED,
    EMBEDDINGS,
    ENCODE,
    FEATURES,
    HAS_FEATURES,
    POSITION_SHIFT,
    REACH,
    SOURCE,
    TOKEN_INPUT,
    TOKENS,
)
from hlo_export.interface.signature import Signature
from lowering.ir import dtypes
from lowering.library.extras import optional
from shape_inference import is_static

USUAL_TYPE = -1  # as a token's type: the one that the model's processor would give it
ID_DIGITS = (1, 256, 256**2)  # LiteRT-LM hands a token's id over in floats, which a GPU rounds past 2048
_NOT_FOR_THE_MODEL = ("input_ids", "attention_mask", "labels")


def sees(steps: Mapping[str, Artifact]) -> bool:
    return EMBED in steps or (ENCODE in steps and SOURCE not in steps[ENCODE].signature.ports.inputs)


def is_token_types(name: str) -> bool:
    return name.endswith("token_type_ids")


def processed(
    processor: Any, question: str, pictures: Sequence[np.ndarray], raw: bool = False
) -> dict[str, Any]:
    """Return what a processor of transformers' makes of them. The pictures stand before the question."""
    images = list(map(optional("PIL.Image", "generation").fromarray, pictures))
    if not hasattr(processor, "tokenizer"):
        return dict(processor([images], return_tensors="pt"))
    if processor.chat_template and not raw:
        content = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        chat = [{"role": "user", "content": content}]
        return dict(processor.apply_chat_template(chat, return_tensors="pt", **options))

    def called(text: str) -> dict[str, Any]:
        return dict(processor(images=[images] if images else None, text=[text], return_tensors="pt"))

    mark = str(getattr(processor, "image_token", ""))
    if not mark or not images or mark in question:
        return called(question)
    try:  # some processors place the pictures themselves
        found = called(question)
        if processor.tokenizer.convert_tokens_to_ids(mark) in found["input_ids"]:
            return found
    except ValueError:
        pass
    return called(mark * len(images) + question)


def without_padding(found: Mapping[str, Any]) -> dict[str, Any]:
    """The programs take no mask, so patches that only fill a picture up, as Pix2Struct's, are left out."""
    mask = found.get("attention_mask")
    if mask is None or mask.all():
        return dict(found)
    if "input_ids" in found or len(mask) != 1:
        raise InputError("the source has padding; give the processor one prompt at a time")
    return {name: x[:, mask[0] != 0] if x.shape[:2] == mask.shape else x for name, x in found.items()}


def inputs_for(signature: Signature, source: Any, prompt: Sequence[int] = ()) -> dict[str, np.ndarray]:
    """`source` is a processor's result, or the one tensor of it that has the pixels."""
    specs = {spec.name: spec for spec in signature.inputs}
    if isinstance(source, str | os.PathLike) or hasattr(source, "getexif"):
        raise InputError(
            "source= takes what a processor gives\n  fix: for a picture as it is, use hlo_export.ask"
        )
    if not isinstance(source, Mapping):
        source = {next(name for name in specs if name != TOKENS): source}
    given = without_padding({name: dtypes.to_numpy(x) for name, x in source.items()})
    if prompt or "input_ids" in given:
        given[TOKENS] = np.array([prompt]) if prompt else given["input_ids"]
    for name in given.keys() - specs.keys() - {TOKENS, *_NOT_FOR_THE_MODEL}:
        if not is_token_types(name):
            raise InputError(
                f"the artifact takes no {name}; its source is {', '.join(specs.keys() - {TOKENS})}"
            )
    sizes = {size: size for spec in specs.values() for size in spec.shape if is_static(size)} | {
        size: length
        for name in specs.keys() & given.keys()
        for size, length in zip(specs[name].shape, given[name].shape, strict=False)
    }
    for name in specs.keys() - given.keys():
        if not is_token_types(name) and not name.endswith("_mask"):
            lacking = "input_ids" if name == TOKENS else name
            raise InputError(
                f"the source lacks {lacking}\n  fix: pass all that the processor gives, as a dict"
            )
        shape = [sizes.get(size, 0) for size in specs[name].shape]
        given[name] = np.full(shape, USUAL_TYPE if is_token_types(name) else 1)
    for name, spec in specs.items():
        if dtypes.is_float(spec.element) and given[name].dtype.kind in "biu":
            raise InputError(
                f"{name} must be floats, as the model's processor gives, but is {given[name].dtype}"
            )
    return {name: np.ascontiguousarray(given[name], spec.element) for name, spec in specs.items()}


class TokenInputs:
    """What `embed` found for each token of a prompt, to hand to the steps part by part."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        self._found = {name: np.array(x) for name, x in found.items()}
        self.length = self._found[FEATURES].shape[1] if found else 0
        if found:
            self._found[HAS_FEATURES] = np.ones((1, self.length, 1), np.int32)

    @classmethod
    def of(cls, embed: Artifact, source: Any, prompt: Sequence[int]) -> "TokenInputs":
        inputs = inputs_for(embed.signature, source, prompt)
        embed.signature.check(list(inputs.values()))
        try:
            return cls(embed.run_in_place(inputs, {}))
        except InputError as error:
            raise InputError(
                f"the prompt's tokens do not fit its pictures ({error})\n"
                "  fix: take both from one call of the model's processor"
            ) from error

    def parts(self, start: int, count: int) -> dict[str, np.ndarray]:
        """A token that follows the prompt has zeros, but its position stays as far off as the last one's."""
        parts = {}
        for name, whole in self._found.items():
            known = whole[:, start : start + count]
            filler = whole[:, -1:] if name == POSITION_SHIFT else np.zeros_like(whole[:, -1:])
            parts[name] = np.concatenate([known, filler.repeat(count - known.shape[1], 1)], 1)
        return parts

    def for_step(self, signature: Signature, start: int, tokens: Sequence[int]) -> dict[str, np.ndarray]:
        if self.length:
            return self.parts(start, len(tokens))
        specs = (spec for spec in signature.inputs if spec.name.startswith((TOKEN_INPUT, EMBEDDINGS)))
        given = {
            spec.name: np.zeros([1, len(tokens), *map(int, spec.shape[2:])], spec.element) for spec in specs
        }
        if EMBEDDINGS in given:
            given[EMBEDDINGS][0, :, : len(ID_DIGITS)] = np.array(tokens)[:, None] // ID_DIGITS % 256
        return given

    def end_of_chunk(self, end: int) -> int:
        """Return the first place from `end` on that no earlier token looks at or past."""
        if REACH not in self._found:
            return end
        ahead = self._found[REACH][0, :, :, 1].max(1)
        furthest = np.maximum.accumulate(np.arange(self.length) + ahead)
        while end <= self.length and furthest[end - 1] >= end:
            end = int(furthest[end - 1]) + 1
        return end
