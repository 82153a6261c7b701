"""What a .litertlm file holds for pictures.

The runtime scales a picture to one size. It puts the rows that a vision encoder gives for it among those that
an embedder gives for the text, and the steps get only these rows. So a row here holds all that a step needs
of a token: the digits of its id, and then its part of each result of `embed`. The steps keep the table of
embeddings, which they may share with the logits.
"""

import copy
import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import templates
from hlo_export.generation.contract import EMBEDDINGS, HAS_FEATURES, REACH, TOKEN_INPUT, TOKENS
from hlo_export.generation.minijinja import literal
from hlo_export.generation.pictures.cut import Cut, Embed, Tensors, picture_token
from hlo_export.generation.pictures.exporting import as_ports, narrowed, refusing
from hlo_export.generation.pictures.prompts import ID_DIGITS, processed
from hlo_export.generation.pictures.samples import PIXELS, QUESTION, accepted
from hlo_export.tflite import to_tflite
from lowering.ir import FLOAT32, INT32, Builder
from lowering.passes.rewriter import Rewriter

_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")  # switches of image processors
_USUAL_SIDE = 448  # for a processor that keeps a picture's size
_COLOUR = (255, 128, 0)
# Before the processor's template, which takes each content in parts.
_IN_PARTS = """
{% set chat = namespace(messages=[], parts=[]) %}
{% for message in messages %}
{% set chat.parts = [] %}
{% for text in message.content.split(MARK) %}
{% if not loop.first %}{% set chat.parts = chat.parts + [{"type": "image"}] %}{% endif %}
{% if text or loop.length == 1 %}
{% set chat.parts = chat.parts + [{"type": "text", "text": text}] %}
{% endif %}
{% endfor %}
{% set chat.messages = chat.messages + [dict(message, content=chat.parts)] %}
{% endfor %}
{% set messages = chat.messages %}
""".replace("\n", "").replace("MARK", f'"{templates.PICTURE}"')


def _refusal(reason: str) -> ExportError:
    return ExportError(
        f"LiteRT-LM cannot give this model its pictures: {reason}\n"
        "  fix: export a .tflite file with --task generation, or the text model alone with --text-only"
    )


class RuntimePictures:
    """Raises the errors that can be told before the export."""

    def __init__(self, model: Any, processor: Any, is_static: bool) -> None:
        if not processor.chat_template or picture_token(model) is None:
            raise _refusal("it has no chat template with a token for them")
        self._model, self.processor = model, copy.deepcopy(processor)
        self._tiles = [name for name in _TILING if getattr(processor.image_processor, name, False)]
        for name in self._tiles:
            setattr(self.processor.image_processor, name, False)
        pixels = self._sample((_USUAL_SIDE, _USUAL_SIDE), 0)[PIXELS]
        if pixels.ndim < 4 or pixels.shape[:-2].numel() != 3:
            raise _refusal("it takes tiles or a grid of patches, and the runtime gives one whole picture")
        self.sides = pixels.shape[-2], pixels.shape[-1]
        example, white, colour = (self._sample(self.sides, each) for each in (0, 255, _COLOUR))
        self._ids = example["input_ids"][0].tolist()
        places = [place for place, token in enumerate(self._ids) if token == picture_token(model)]
        self._span = slice(places[0], places[-1] + 1)
        self.token = processor.tokenizer.convert_ids_to_tokens(picture_token(model))
        with refusing(model), torch.no_grad():
            self.encoder = _Encoder(Embed(Cut(model, example), example), example, white[PIXELS], self._span)
            found = self.encoder.embed(**narrowed(example))
        shown = self.encoder.pixels((torch.tensor(_COLOUR) / 255).expand(1, *self.sides, 3))
        if not torch.allclose(shown, colour[PIXELS], atol=0.02):
            raise _refusal("its processor does more to a pixel than to scale it")
        if self.encoder.embed.cut.position_axes is not None:
            raise _refusal("its positions differ from the runtime's")
        if REACH in found:
            self._require_local(found[REACH][0, :, :, 1].amax(1), is_static)
        self.tokenizer = self._tokenizer()
        self._start = self._start_tokens()
        self.sections: dict[str, TFLiteModel] = {}

    def _sample(self, sides: tuple[int, int], colour: Any) -> Tensors:
        picture = np.full((*sides, 3), colour, np.uint8)
        return accepted(self._model, processed(self.processor, QUESTION, [picture]))

    def _require_local(self, ahead: torch.Tensor, is_static: bool) -> None:
        looking = ahead.nonzero()[:, 0]
        if looking[0] < self._span.start or (looking + ahead[looking]).max() >= self._span.stop:
            raise _refusal("all the tokens of its prompt see each other")
        if is_static:
            raise _refusal("a picture's tokens see each other, and the form for the GPU takes them in chunks")

    def _tokenizer(self) -> Any:
        """Return one with a template that writes a single token where the encoder's rows belong."""
        processor, mark = self.processor, self.processor.image_token
        picture = np.zeros((*self.sides, 3), np.uint8)
        found = processor(images=[[picture]], text=[mark], return_text_replacement_offsets=True)
        written = found["text_replacement_offsets"][0][0]["replacement"]
        written = written.partition(self.token)[0] + self.token + written.rpartition(self.token)[2]
        own = processor.chat_template
        own = own["default"] if isinstance(own, Mapping) else own
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = (
            f"{_IN_PARTS}{{% set marked_chat %}}{own}{{% endset %}}"
            f"{{{{ marked_chat.replace({literal(mark)}, {literal(written)}) }}}}"
        )
        return tokenizer

    def _start_tokens(self) -> list[int]:
        """Return those that the processor puts before the template's text. Warns of all that will differ."""
        tokenizer, chat = self.tokenizer, [{"role": "user", "content": templates.PICTURE + QUESTION}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        before, after = tokenizer(text.split(self.token, 1), add_special_tokens=False).input_ids
        start = self._ids[:1] if self._ids[0] == tokenizer.bos_token_id != before[0] else []
        if start + before + self._ids[self._span] + after != self._ids:
            warnings.warn("LiteRT-LM splits the text next to a picture into other tokens", stacklevel=2)
        tiles = ", and makes no tiles of it" if self._tiles else ""
        warnings.warn(
            f"LiteRT-LM stretches each picture to {self.sides[1]} x {self.sides[0]} pixels{tiles}. "
            "So its answers may differ from transformers', which a .tflite file gives",
            stacklevel=2,
        )
        return start

    def describe(self, metadata: Any) -> None:
        if self._start:
            metadata.start_token.token_ids.ids.extend(self._start)
        generic_model = metadata.llm_model_type.generic_model
        generic_model.image_enabled = True
        generic_model.image_tensor_height, generic_model.image_tensor_width = self.sides
        generic_model.image_token_regex = generic_model.delimiter_regex = f"({re.escape(self.token)})"

    def convert(self, converted: Callable[[Program], TFLiteModel]) -> None:
        """Make the other models of the file, by the names of their sections."""
        with refusing(self._model):
            encoder = export_to_stablehlo(self.encoder, (torch.zeros(1, *self.sides, 3),))
        embedder = _Embedder(int(encoder.signature.outputs[0].shape[-1])).eval()
        self.sections["VISION_ENCODER"] = converted(encoder)
        self.sections["EMBEDDER"] = to_tflite(
            export_to_stablehlo(embedder, (torch.zeros(1, 1, dtype=torch.int32),))
        )


def _digits(tokens: torch.Tensor) -> torch.Tensor:
    return torch.stack([tokens // unit % 256 for unit in ID_DIGITS], -1).float()


class _Embedder(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, token_ids: torch.Tensor) -> Tensors:
        return {EMBEDDINGS: F.pad(_digits(token_ids), (0, self.width - len(ID_DIGITS)))}


class _Encoder(torch.nn.Module):
    """Takes (1, height, width, 3) from 0 to 1. `example` has a black picture, whose tokens are at `span`."""

    def __init__(self, embed: Embed, example: Tensors, white: torch.Tensor, span: slice) -> None:
        super().__init__()
        self.embed, self.span, self.training = embed, span, False
        self.others = as_ports({name: x for name, x in example.items() if name != PIXELS})
        self.black = example[PIXELS][..., :1, :1].clone()
        self.scale = white[..., :1, :1] - self.black

    def pixels(self, images: torch.Tensor) -> torch.Tensor:
        return images[0].permute(2, 0, 1) * self.scale + self.black

    def forward(self, images: torch.Tensor) -> Tensors:
        tokens = self.others[TOKENS]
        found = self.embed(**self.others, **{PIXELS: self.pixels(images)})
        found[HAS_FEATURES] = torch.ones(*tokens.shape, 1)
        rows = torch.cat([_digits(tokens), *(found[name].flatten(2).float() for name in sorted(found))], 2)
        return {"features": rows[:, self.span]}


def taking_rows(step: Program) -> Program:
    """Return a step that takes the runtime's rows, in place of the inputs that they hold."""
    module = step.polymorphic
    b, own = Builder(module.sizes), dict(zip(module.inputs, module.main.parameters, strict=True))
    packed = {name: own[name] for name in sorted(own) if name.startswith(TOKEN_INPUT)}
    widths = {name: int(math.prod(x.shape[2:])) for name, x in packed.items()}
    names = [name for name in own if name != TOKENS and name not in packed]
    given = {name: b.parameter(own[name].element, own[name].shape) for name in names}
    rows = b.parameter(FLOAT32, (*own[TOKENS].shape, len(ID_DIGITS) + sum(widths.values())))
    digits = b.convert(b.slice_axis(rows, 2, 0, start := len(ID_DIGITS)), INT32)
    given[TOKENS] = b.reduce(digits * b.constant(np.array([[ID_DIGITS]], np.int32)), "add", [2])
    for name, x in packed.items():
        part = b.slice_axis(rows, 2, start, start + widths[name])
        given[name] = b.convert(b.reshape(part, x.shape), x.element)
        start += widths[name]
    main = b.finish(Rewriter(b).inline(module.main, [given[name] for name in own]))
    inputs = [*names, EMBEDDINGS]
    arguments = {name: {"tensor": index} for index, name in enumerate(inputs)}
    calling = dataclasses.replace(module.calling, arguments=arguments, positional=[])
    return Program(dataclasses.replace(module, main=main, inputs=inputs, calling=calling))
