"""From a stock `transformers` model to the programs that generate with it."""

import contextlib
import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

from hlo_export.artifacts.program import Program
from hlo_export.capture.adapters import merged
from hlo_export.errors import CaptureError, ExportError
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import contract, lengths, settings
from hlo_export.generation.contract import (
    CAPACITY,
    LOGITS,
    MASK,
    NEW,
    POSITIONS,
    SOURCE_LENGTH,
    TEXT_LENGTH,
    TOKENS,
    WINDOW_ROWS,
    Notes,
)
from hlo_export.interface.signature import LOOKAHEAD
from hlo_export.verification.report import error_of, tolerance_for
from lowering.library.extras import optional
from lowering.passes.attention.pieces import IN_CHUNKS

_SOUND = re.compile(r"input_(features|values)|audio_")
_CHUNK = 256  # tokens in one call, on the way to a length that is checked
_USUAL_SOURCE = 512  # tokens, for a model that states no limit
_TRIED = (3, 1, 4, 1)  # the lengths of the calls that are compared with the model run without a cache
_SHORTEST_DRAFTED = 32  # a text with fewer tokens hardly repeats itself
_MOST_TRIED = 8192  # rows of the cache in those calls
_FITS = (f"{NEW} <= {CAPACITY}", f"{NEW} <= {WINDOW_ROWS}", f"{WINDOW_ROWS} <= {CAPACITY}")
_MODEL_ERRORS = (CaptureError, RuntimeError, TypeError, ValueError, AttributeError, LookupError)
_BY_HAND = "  fix: export it with export_to_stablehlo, and pass its cache in and out yourself"


def export_for_generation(
    model: Any,
    *,
    max_length: int,
    max_source_length: int | None = None,
    text_only: bool = False,
    without_sound: bool = False,
    processor: Any = None,
) -> dict[str, Program]:
    """Export a language, speech or vision-language model of transformers, for `generate`.

    The programs keep a key-value cache, so each new token costs one short step. See docs/generation.md.

    Args:
        model: a `transformers` model with a language-model head, or a `PeftModel` of one.
        max_length: the most tokens of a prompt and its continuation together.
        max_source_length: the most tokens, samples or frames that an encoder takes. By default, as many
            tokens as it can, or a minute of sound.
        text_only: leave out the parts that read pictures or sound.
        without_sound: leave out a decoder's part that hears. Otherwise such a model is refused.
        processor: for speech or pictures, with the tokenizer. By default the checkpoint's.

    Returns:
        A dict of programs, for `to_tflite` or `generate`: "prefill", "decode" and any others that the model
        needs. docs/generation.md#the-programs describes them.

    Raises:
        CaptureError: the model's cache is of a kind that is not covered.
    """
    transformers = optional("transformers", "generation")
    if not hasattr(getattr(transformers, "cache_utils", None), "DummyLayer"):
        raise ExportError(f"transformers is {transformers.__version__}: pip install 'transformers>=5.27'")
    from hlo_export.generation import caches, speech_models, steps
    from hlo_export.generation.pictures import exporting as seeing

    model = merged(model)
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise ExportError(
            f"{type(model).__name__} cannot generate\n  fix: load it with AutoModelForCausalLM or its kin"
        )
    if model.training:
        raise ExportError(
            "the model is in training mode, in which it drops its cache\n  fix: call model.eval()"
        )
    _require_length("max_length", max_length, lengths.longest(model))
    if model.main_input_name == "input_ids" and not (text_only or without_sound):
        _require_no_sound(model, seeing.sees(model))
    if text_only and seeing.needs_pictures(model):
        raise ExportError(
            f"{type(model).__name__} cannot generate without a picture\n"
            "  fix: leave out text_only=True, or in a shell --text-only"
        )
    pictures = None if text_only else seeing.pictures_of(model, processor, max_length)
    model = pictures.text_model if pictures else model
    source, source_dim = pictures.source() if pictures else source_of(model, max_source_length, max_length)
    try:
        stock = steps.Stock(model, source, max_length)
        prefill, decode, encode = steps.Step(stock, False), steps.Step(stock, True), steps.Encode(stock)
        takes_chunks, restart = _checked(stock, prefill, decode, max_length), stock.restart()
    except _MODEL_ERRORS as error:
        raise CaptureError(
            f"{type(model).__name__} is not covered for generation: {error}\n{_BY_HAND}"
        ) from error

    call: Any = functools.partial(_call, stock)
    if isinstance(pictures, seeing.EmbeddedPictures):
        prefill, decode, call = pictures.step(prefill), pictures.step(decode), pictures.extended(call)
        pictures.check(decode, call, functools.partial(_empty, stock), takes_chunks)
    stop, start = special_tokens(model)
    begin = getattr(model.generation_config, "bos_token_id", None)
    first = begin if isinstance(begin, int) else None
    notes = Notes(
        max_length,
        stop,
        start,
        settings=settings.of_model(model),
        restart=restart,
        window=stock.window,
        first=first,
    )
    programs: dict[str, Program] = {}
    if pictures:
        programs, notes = pictures.programs(encode), pictures.with_processor(notes)
    elif source is not None:
        if speech_models.hears(model):
            programs, notes = speech_models.with_features(notes, model, processor, source, source_dim)
        programs[contract.ENCODE] = export_to_stablehlo(encode, (source,), dynamic_shapes=({1: source_dim},))
        source_dim = speech_models.encoded_dim(programs[contract.ENCODE]) or source_dim

    def exported(step: torch.nn.Module, count: int, new: Any) -> Program:
        least = 1 if new else count
        capacity, window_rows = (
            Dim(name, min=least, max=stock.most_rows) for name in (CAPACITY, WINDOW_ROWS)
        )
        shapes = {TOKENS: {1: new}, POSITIONS: {0: new}, MASK: {2: new, 3: capacity}}
        for tensors, dim in (
            (stock.tensors, capacity),
            (stock.windows, window_rows),
            (stock.crossed, source_dim),
        ):
            shapes |= {name: {axis: dim} if (axis := caches.length_axis(name)) else {} for name in tensors}
        example = call(count, 0, _empty(stock, 13), count)
        shapes |= {name: {1: new} for name in example if name.startswith(contract.TOKEN_INPUT)}
        shapes = {name: shapes.get(name, {}) for name in example}
        with warnings.catch_warnings():  # that the tokens must fit into the cache is no news
            warnings.filterwarnings("ignore", f".* needs ({'|'.join(_FITS)}),")
            program = export_to_stablehlo(step, (), example, dynamic_shapes=shapes)
        coverage = program.signature.coverage
        limits = [limit for limit in coverage.limits if limit.needs not in _FITS]
        module = dataclasses.replace(coverage, limits=limits).attached_to(program.polymorphic)
        if new:  # `generate` feeds short chunks, for which attention in pieces would only cost time
            module = dataclasses.replace(module, metadata={**module.metadata, IN_CHUNKS: "true"})
        has_notes = step is decode and count == 1
        return Program(notes.attached_to(module) if has_notes else module, origin=program.origin)

    new = Dim(NEW, min=1, max=max_length)
    programs = {
        contract.PREFILL: exported(prefill, 2, new) if takes_chunks else exported(prefill, 1, None),
        contract.DECODE: exported(decode, 1, None),
        **programs,
    }
    # A wrong guess cannot be taken out of a state, nor out of the factors that a text's length picks.
    if takes_chunks and not (stock.has_states or stock.switch) and max_length >= _SHORTEST_DRAFTED:
        programs[LOOKAHEAD] = exported(decode, 1 + contract.DRAFT, None)
    return programs


def _require_no_sound(model: Any, sees: bool) -> None:
    takes = list(filter(_SOUND.search, inspect.signature(model.forward).parameters))
    if takes and getattr(model.config, "audio_config", True) is not None:
        keeping = ". To keep its pictures, pass without_sound=True, or --without-sound" if sees else ""
        raise ExportError(
            f"{type(model).__name__} also takes {takes[0]}, and the part that reads it cannot be exported\n"
            f"  fix: to export the text model alone, pass text_only=True, or in a shell --text-only{keeping}"
        )


def _require_length(name: str, length: Any, most: int | None) -> None:
    if type(length) is not int or length < 2:
        raise ExportError(f"{name} must be a whole number of at least 2, but is {length!r}")
    if most is not None and length > most:
        raise ExportError(f"{name} is {length}, but the model has only {most} positions")


def source_of(model: Any, given: int | None, max_length: int) -> tuple[torch.Tensor | None, Any]:
    """An example of what the encoder takes, and the Dim of its length."""
    from hlo_export.generation import speech_models  # it imports transformers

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
    if speech_models.hears(model):
        _require_length("max_source_length", 2 if given is None else given, None)
        return speech_models.source_of(model, given)
    raise CaptureError(
        f"{type(model).__name__} is not covered for generation: its encoder takes {model.main_input_name}, "
        f"not tokens or sound\n{_BY_HAND}"
    )


def special_tokens(model: Any) -> tuple[list[int], list[int]]:
    def listed(name: str) -> list[int]:
        ids = getattr(model.generation_config, name, None)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    start = listed("decoder_start_token_id") or listed("bos_token_id")
    return listed("eos_token_id"), start if model.config.is_encoder_decoder else []


def _empty(stock: Any, capacity: int) -> dict[str, torch.Tensor]:
    from hlo_export.generation.caches import length_axis

    return {
        name: x.new_zeros([capacity if axis == length_axis(name) else n for axis, n in enumerate(x.shape)])
        for name, x in stock.tensors.items()
    }


def _call(
    stock: Any, count: int, start: int, cache: Mapping[str, torch.Tensor], text_length: int, dropped: int = 0
) -> dict[str, torch.Tensor]:
    """`dropped` counts the positions before the first that the tensors with a window hold."""
    positions = torch.arange(start, start + count, dtype=torch.int32)
    crossed = {name: x.contiguous() for name, x in stock.crossed.items()}
    length = {TEXT_LENGTH: torch.tensor([text_length], dtype=torch.int32)} if stock.switch else {}
    given = {TOKENS: _tokens_at(stock, positions), POSITIONS: positions, **length, **cache, **crossed}
    if stock.takes_mask:
        given[MASK] = torch.zeros(1, 1, count, dropped + cache[min(stock.windows)].shape[2])
    return given


def _tokens_at(stock: Any, positions: torch.Tensor) -> torch.Tensor:
    return ((7 * positions + 5) % stock.vocabulary)[None]


def _checked(stock: Any, prefill: torch.nn.Module, decode: torch.nn.Module, max_length: int) -> bool:
    """Compares the steps with the model run without a cache. Returns whether they take chunks of tokens."""
    if stock.windows:
        with contextlib.suppress(*_MODEL_ERRORS):
            return _compared(stock, prefill, decode, max_length)
        stock.windows = {}  # it may still be right with every position kept
    return _compared(stock, prefill, decode, max_length)


def _compared(stock: Any, prefill: torch.nn.Module, decode: torch.nn.Module, max_length: int) -> bool:
    tolerance, room = tolerance_for(stock.model.dtype), min(max_length, _MOST_TRIED)
    short = min(sum(_TRIED), max_length)
    # Mamba's scan starts from no state whenever it gets several tokens.
    takes_chunks = _error(stock, prefill, decode, short, room, True) <= tolerance
    totals = [] if takes_chunks else [short]
    totals += [min(n + sum(_TRIED), max_length) for n in lengths.thresholds(stock.model, max_length)[-1:]]
    for total in totals:
        if (error := _error(stock, prefill, decode, total, room, takes_chunks)) > tolerance:
            raise CaptureError(
                f"with a cache of fixed capacity, its logits change by {error:.2g} within {total} tokens"
            )
    return takes_chunks


@torch.no_grad()
def _error(
    stock: Any, prefill: torch.nn.Module, decode: torch.nn.Module, total: int, capacity: int, in_chunks: bool
) -> float:
    """That of the logits of a text's last few tokens.

    A model that takes the cache's size for the tokens' count goes wrong the sooner, the larger it is.
    """
    from hlo_export.generation.caches import without_first

    cache, logits, compared = _empty(stock, max(capacity, total)), [], min(sum(_TRIED), total)
    length, chunk = total - compared, _CHUNK if in_chunks else 1
    for start in range(0, length, chunk):
        cache = prefill(**_call(stock, min(chunk, length - start), start, cache, total))
    dropped = max(length - stock.window + 1, 0) if stock.window else 0
    cache = without_first(cache, stock.windows, dropped)
    for most in _TRIED if in_chunks else [1] * compared:
        if count := min(most, total - length):
            cache = decode(**_call(stock, count, length, cache, total, dropped))
            logits.append(cache.pop(LOGITS))
            length += count
    last = {"logits_to_keep": compared} if "logits_to_keep" in stock.takes else {}
    wanted = stock.call(_tokens_at(stock, torch.arange(total)), stock.source, use_cache=False, **last).logits
    return error_of(torch.cat(logits, 1), wanted[:, -compared:].float())
