"""From a stock `transformers` model to the programs that generate with it."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

from hlo_export.artifacts.program import Program
from hlo_export.errors import CaptureError, ExportError
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import contract, settings
from hlo_export.generation.contract import CAPACITY, LOGITS, NEW, POSITIONS, SOURCE_LENGTH, TOKENS, Notes
from hlo_export.verification.report import error_of, tolerance_for
from lowering.library.extras import optional

_LENGTHS = ("max_target_positions", "max_position_embeddings")
_USUAL_SOURCE = 512  # tokens, for a model that states no limit
_TRIED = (3, 1, 4, 1)  # the lengths of the calls that are compared with the model run without a cache
_MOST_TRIED = 8192  # rows of the cache in those calls
_FITS = f"{NEW} <= {CAPACITY}"
_BY_HAND = "  fix: export it with export_to_stablehlo, and pass its cache in and out yourself"


def export_for_generation(
    model: Any, *, max_length: int, max_source_length: int | None = None
) -> dict[str, Program]:
    """The programs "prefill", "decode" and, for an encoder-decoder, "encode".

    Args:
        model: a `transformers` model with a language-model head.
        max_length: the most tokens of a prompt and its continuation together.
        max_source_length: the most tokens that an encoder of text takes. By default, as many as it can.

    Raises:
        CaptureError: the model's cache is of a kind that is not covered.
    """
    transformers = optional("transformers", "generation")
    if not hasattr(getattr(transformers, "cache_utils", None), "DummyLayer"):
        raise ExportError(f"transformers is {transformers.__version__}: pip install 'transformers>=5.27'")
    from hlo_export.generation import caches, steps

    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise ExportError(
            f"{type(model).__name__} cannot generate\n  fix: load it with AutoModelForCausalLM or its kin"
        )
    if model.training:
        raise ExportError(
            "the model is in training mode, in which it drops its cache\n  fix: call model.eval()"
        )
    _require_length("max_length", max_length, longest(model))
    source, source_dim = _source(model, max_source_length, max_length)
    room = min(max_length, _MOST_TRIED)
    try:
        stock = steps.Stock(model, source)
        prefill, decode, encode = steps.Step(stock, False), steps.Step(stock, True), steps.Encode(stock)
        # Mamba's scan starts from no state whenever it gets several tokens.
        takes_chunks = _error(stock, decode, _TRIED, room) <= tolerance_for(model.dtype)
        if not takes_chunks and (error := _error(stock, decode, [1] * sum(_TRIED), room)) > tolerance_for(
            model.dtype
        ):
            raise CaptureError(f"with a cache of fixed capacity, its logits change by {error:.2g}")
    except (CaptureError, RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        raise CaptureError(
            f"{type(model).__name__} is not covered for generation: {error}\n{_BY_HAND}"
        ) from error

    # LiteRT-LM lets the capacity pass the length: by a prompt's, and by the step in which it grows.
    capacity = Dim(CAPACITY, min=1, max=2 * max_length + 64)

    def exported(step: torch.nn.Module, count: int, new: Any) -> Program:
        shapes = {TOKENS: {1: new}, POSITIONS: {0: new}}
        for tensors, dim in ((stock.tensors, capacity), (stock.crossed, source_dim)):
            shapes |= {name: {axis: dim} if (axis := caches.length_axis(name)) else {} for name in tensors}
        example = _call(stock, count, 0, _empty(stock, 13))
        with warnings.catch_warnings():  # that the tokens must fit into the cache is no news
            warnings.filterwarnings("ignore", f".* needs {_FITS},")
            program = export_to_stablehlo(step, (), example, dynamic_shapes=shapes)
        coverage = program.signature.coverage
        limits = [limit for limit in coverage.limits if limit.needs != _FITS]
        module = dataclasses.replace(coverage, limits=limits).attached_to(program.polymorphic)
        return Program(notes.attached_to(module) if step is decode else module, origin=program.origin)

    notes, new = Notes(max_length, *special_tokens(model), settings=settings.of_model(model)), Dim(NEW, min=1, max=max_length)
    programs = {
        contract.PREFILL: exported(prefill, 2, new) if takes_chunks else exported(prefill, 1, None),
        contract.DECODE: exported(decode, 1, None),
    }
    if source is not None:
        programs[contract.ENCODE] = export_to_stablehlo(encode, (source,), dynamic_shapes=({1: source_dim},))
    return programs


def longest(model: Any) -> int | None:
    """The most positions that its config states."""
    config = model.config.get_text_config(decoder=True)
    return next((n for name in _LENGTHS if (n := getattr(config, name, None) or 0) > 0), None)


def _require_length(name: str, length: Any, most: int | None) -> None:
    if type(length) is not int or length < 2:
        raise ExportError(f"{name} must be a whole number of at least 2, but is {length!r}")
    if most is not None and length > most:
        raise ExportError(f"{name} is {length}, but the model has only {most} positions")


def _source(model: Any, given: int | None, max_length: int) -> tuple[torch.Tensor | None, Any]:
    """An example of what the encoder takes, and the Dim of its length."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if not config.is_encoder_decoder:
        return None, None
    if model.main_input_name == "input_ids":
        most = getattr(config, "max_position_embeddings", None)
        length = (most or max(_USUAL_SOURCE, max_length)) if given is None else given
        _require_length("max_source_length", length, most)
        ids = torch.randint(
            model.get_input_embeddings().num_embeddings, (1, min(5, length)), generator=generator
        )
        return ids.int(), Dim(SOURCE_LENGTH, min=1, max=length)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        return torch.randn(shape, generator=generator).to(model.dtype), None
    raise CaptureError(
        f"{type(model).__name__} is not covered for generation: its encoder takes {model.main_input_name}, "
        f"not tokens or Whisper's spectrogram\n{_BY_HAND}"
    )


def special_tokens(model: Any) -> tuple[list[int], list[int]]:
    def listed(name: str) -> list[int]:
        ids = getattr(model.generation_config, name, None)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    start = listed("decoder_start_token_id") + listed("forced_bos_token_id")
    return listed("eos_token_id"), start if model.config.is_encoder_decoder else []


def _empty(stock: Any, capacity: int) -> dict[str, torch.Tensor]:
    from hlo_export.generation.caches import length_axis

    return {
        name: x.new_zeros([capacity if axis == length_axis(name) else n for axis, n in enumerate(x.shape)])
        for name, x in stock.tensors.items()
    }


def _call(stock: Any, count: int, start: int, cache: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    positions = torch.arange(start, start + count, dtype=torch.int32)
    crossed = {name: x.contiguous() for name, x in stock.crossed.items()}
    return {TOKENS: _tokens_at(stock, positions), POSITIONS: positions, **cache, **crossed}


def _tokens_at(stock: Any, positions: torch.Tensor) -> torch.Tensor:
    return ((7 * positions + 5) % stock.vocabulary)[None]


@torch.no_grad()
def _error(stock: Any, step: torch.nn.Module, counts: Any, capacity: int) -> float:
    """A model that takes the cache's size for the tokens' count goes wrong the sooner, the larger it is."""
    cache, logits, length = _empty(stock, max(capacity, sum(counts))), [], 0
    for count in counts:
        cache = step(**_call(stock, count, length, cache))
        logits.append(cache.pop(LOGITS))
        length += count
    wanted = stock.call(_tokens_at(stock, torch.arange(length)), stock.source, use_cache=False).logits
    return error_of(torch.cat(logits, 1), wanted.float())
