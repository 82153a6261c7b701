"""The program that reads a model's pictures, and the check that the steps follow it."""

import abc
import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.export import Dim

from hlo_export.artifacts.program import Program
from hlo_export.errors import CaptureError, ExportError, LoweringError
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import caches, packed
from hlo_export.generation.contract import EMBED, ENCODE, LOGITS, SOURCE_LENGTH, TOKENS, Notes
from hlo_export.generation.pictures import samples
from hlo_export.generation.pictures.cut import Cut, Embed, SeeingStep, Tensors
from hlo_export.generation.pictures.prompts import TokenInputs
from hlo_export.verification.report import error_of, tolerance_for

_TEXT_ALONE = "\n  fix: to export the text model alone, pass text_only=True, or in a shell --text-only"
_PICTURES = re.compile(r"^pixel_values|_patches$|^images$")
_NEW = 3  # tokens that are compared with those of `generate`
_MOST_KEYS = 1 << 20  # that an encoder gives


def sees(model: Any) -> bool:
    return any(map(_PICTURES.search, inspect.signature(model.forward).parameters))


def needs_pictures(model: Any) -> bool:
    """Tell whether there is no text model to export alone."""
    return sees(model) and model.main_input_name != "input_ids"


def fix_for(model: Any) -> str:
    return "" if needs_pictures(model) else _TEXT_ALONE


def _is_whole(processor: Any) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


def processor_of(model: Any) -> Any:
    """Return that of the checkpoint which the model came from. Some have only its two parts."""
    name, options = model.name_or_path, {"trust_remote_code": False}
    found = transformers.AutoProcessor.from_pretrained(name, **options)
    if _is_whole(found):
        return found
    parts = (transformers.AutoImageProcessor, transformers.AutoTokenizer)
    return transformers.TrOCRProcessor(*(part.from_pretrained(name, **options) for part in parts))


def pictures_of(model: Any, processor: Any, max_length: int) -> "Pictures | None":
    if not sees(model):
        return None
    if processor is None and model.name_or_path:
        with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
            processor = processor_of(model)
    if processor is not None and not _is_whole(processor):
        raise ExportError(
            f"processor= needs an image processor and a tokenizer, but is {type(processor).__name__}"
        )
    model = as_exported(model)
    kind = EncodedPictures if model.config.is_encoder_decoder else EmbeddedPictures
    return kind(model, processor, max_length)


def as_exported(model: Any) -> Any:
    """BLIP's captioner is an encoder-decoder in all but its interface."""
    if not isinstance(model, transformers.BlipForConditionalGeneration):
        return model
    parts = {"encoder": copy.copy(model.vision_model), "decoder": copy.copy(model.text_decoder)}
    for part in parts.values():
        part.config = copy.deepcopy(part.config)
    pair, text = transformers.VisionEncoderDecoderModel(**parts).eval(), model.config.text_config
    pair.generation_config = copy.deepcopy(model.text_decoder.generation_config)
    pair.generation_config.update(decoder_start_token_id=text.bos_token_id, eos_token_id=text.sep_token_id)
    return pair


def text_model_of(model: Any) -> Any:
    """BLIP-2's own forward cannot do without a picture, and it generates with this part."""
    inner = getattr(model, "language_model", None)
    return inner if inner is not None and inner.can_generate() else model


@contextlib.contextmanager
def refusing(model: Any) -> Iterator[None]:
    try:
        yield
    except (CaptureError, LoweringError, *samples.MODEL_ERRORS) as error:
        problem = f"the part of {type(model).__name__} that reads pictures cannot be exported"
        raise CaptureError(f"{problem}: {error}{fix_for(model)}") from error


def as_ports(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {TOKENS if name == "input_ids" else name: x for name, x in inputs.items()}


def narrowed(inputs: Tensors) -> Tensors:
    types = {torch.int64: torch.int32, torch.float64: torch.float32}
    return as_ports({name: x.to(types.get(x.dtype, x.dtype)) for name, x in inputs.items()})


class Pictures(abc.ABC):
    """The part of `model` that reads pictures. The steps run `text_model`."""

    def __init__(self, model: Any, processor: Any, max_length: int) -> None:
        self.model, self.text_model = model, text_model_of(model)
        self._processor, self._max_length = processor, max_length
        with refusing(model):
            found = samples.samples_of(model, processor)
        self.example, self._dims = found[0], samples.dims_of(model, found, max_length)

    def source(self) -> tuple[Any, Any]:
        """Return an example of what an encoder takes, and the Dim of the keys that it gives."""
        return None, None

    @abc.abstractmethod
    def programs(self, encode: torch.nn.Module) -> dict[str, Program]:
        """Return those that the steps need."""

    def with_processor(self, notes: Notes) -> Notes:
        if self._processor is None:
            return notes
        return notes.with_files(packed.files_of(self._processor, self.text_model))

    def _exported(self, module: torch.nn.Module) -> Program:
        with refusing(self.model):
            return export_to_stablehlo(
                module, (), narrowed(self.example), dynamic_shapes=as_ports(self._dims)
            )


class EncodedPictures(Pictures):
    """The source of an encoder-decoder."""

    def source(self) -> tuple[Any, Any]:
        return self.example, Dim(SOURCE_LENGTH, min=1, max=_MOST_KEYS) if any(self._dims.values()) else None

    def programs(self, encode: torch.nn.Module) -> dict[str, Program]:
        return {ENCODE: self._exported(_EncodePictures(encode, self.example))}


class _EncodePictures(torch.nn.Module):
    def __init__(self, encode: Any, example: Tensors) -> None:
        super().__init__()
        self.model, self.encode, self.training = encode.model, encode, False
        self.ports = as_ports({name: (name, x.dtype) for name, x in example.items()})

    def forward(self, **given: torch.Tensor) -> Tensors:
        return self.encode({name: given[port].to(dtype) for port, (name, dtype) in self.ports.items()})


class EmbeddedPictures(Pictures):
    """Those that take the place of tokens in a decoder's prompt."""

    def __init__(self, model: Any, processor: Any, max_length: int) -> None:
        super().__init__(model, processor, max_length)
        if self.text_model.config.is_encoder_decoder:
            with refusing(model):
                raise CaptureError("it hands them to an encoder-decoder of its own")
        if (length := self.example["input_ids"].shape[1]) >= max_length:
            raise ExportError(
                f"max_length is {max_length}, but a prompt with a picture takes {length} tokens"
            )
        with refusing(model), torch.no_grad():
            self.cut = Cut(model, self.example)
            self.embed = Embed(self.cut, self.example)
            found = self.embed(**narrowed(self.example))
        self._inputs = TokenInputs({name: x.numpy() for name, x in found.items()})

    def programs(self, encode: torch.nn.Module) -> dict[str, Program]:
        return {EMBED: self._exported(self.embed)}

    def step(self, plain: torch.nn.Module) -> Any:
        return SeeingStep(plain, self.cut)

    def extended(self, call: Callable[..., Tensors]) -> Callable[..., Tensors]:
        """`call` gives a plain step's inputs for a count of tokens from a start. Add the example's part."""

        def extended(count: int, start: int, *more: Any) -> Tensors:
            parts = self._inputs.parts(start, count)
            return call(count, start, *more) | {name: torch.from_numpy(x) for name, x in parts.items()}

        return extended

    @torch.no_grad()
    def check(
        self,
        decode: torch.nn.Module,
        call: Callable[..., Tensors],
        empty: Callable[[int], Tensors],
        in_chunks: bool,
    ) -> None:
        """Compare `decode`, which takes the example in parts, with the model's `generate`."""
        with refusing(self.model):
            prompt = self.example["input_ids"].shape[1]
            cache = empty(prompt + _NEW)
            if self.cut.masks and not all(map(caches.length_axis, cache)):
                raise CaptureError("its tokens look ahead, and it has layers with a state")
            text, wanted = generated(self.model, self.example, min(_NEW, self._max_length - prompt))
            start, logits = 0, []
            while start < len(text) - 1:
                end = self._inputs.end_of_chunk(start + (max(1, (prompt - start) // 2) if in_chunks else 1))
                tokens = {TOKENS: torch.tensor([text[start:end]], dtype=torch.int32)}
                cache = decode(**call(end - start, start, cache, len(text)) | tokens)
                logits.append(cache.pop(LOGITS)[0, -1])
                start = end
            if (error := error_of(torch.stack(logits[-len(wanted) :]), wanted)) > tolerance_for(
                self.model.dtype
            ):
                raise CaptureError(f"after a picture, the logits differ from its generate's by {error:.2g}")


def generated(model: Any, inputs: Tensors, count: int) -> tuple[Sequence[int], torch.Tensor]:
    """Return the whole text, and the logits of its new tokens. The checkpoint's settings are left out."""
    plain = copy.copy(model)
    start = model.generation_config.decoder_start_token_id
    plain.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=model.generation_config.bos_token_id if start is None else start
    )
    options = {"max_new_tokens": count, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    outputs = plain.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return outputs.sequences[0].tolist(), torch.cat(outputs.logits).float()
