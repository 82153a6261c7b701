"""Letting a language model write the text on which its weights are rounded."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError
from hlo_export.generation import contract
from hlo_export.generation.contract import SOURCE_LENGTH, Notes
from hlo_export.generation.decoding import generate
from hlo_export.interface.signature import Signature
from lowering.ir import dtypes
from lowering.progress import progress

_TEXTS = 32
_LENGTH = 128  # the most new tokens of each, and the most of a prompt that is read
_SOURCE = 32  # tokens, of a source that is made up
_WHISPERS_TOKENS = 3  # its language, its task and the one against timestamps
_WORDS_FOR_A_TOKEN = 256  # a model with a smaller vocabulary is a small one, and needs less text

Start = Mapping[str, Any]  # the prompt and the source of a call to `generate`


def writer(
    signatures: Mapping[str, Signature], samples: Iterable[Any] | None
) -> Callable[[TFLiteModel], None] | None:
    """Return a function that has a file with these signatures write some texts, or None if it cannot.

    Each sample is a prompt, an encoder-decoder's source, or all that a tokenizer or a processor gives.
    """
    decode = signatures.get(contract.DECODE)
    if decode is None or not decode.generation:
        return None
    notes = Notes.of(decode)
    vocabulary = int(decode.outputs[-1].shape[-1])
    encode = signatures.get(contract.ENCODE) if notes.start else None
    if samples is not None:
        starts = [_start(sample, notes, encode) for sample in samples]
        if not starts:
            raise ExportError("samples is empty")
    elif encode and any(dtypes.is_float(x.element) for x in encode.inputs):  # a sound or a picture
        return None
    else:
        starts = list(itertools.islice(_made_up(notes, vocabulary, encode), _TEXTS))
    length = int(np.clip(vocabulary // _WORDS_FOR_A_TOKEN, 8, _LENGTH))
    return functools.partial(_write, starts, length, notes)


def _start(sample: Any, notes: Notes, encode: Signature | None) -> Start:
    if isinstance(sample, str):
        raise ExportError("a sample for generation must be token ids, not text\n  fix: tokenize it")
    if encode:
        if isinstance(sample, Mapping) and encode.inputs[0].name == contract.SOURCE:
            sample = next(iter(sample.values()), ())  # its main input comes first
        return {"prompt": None, "source": sample}
    if isinstance(sample, Mapping):
        if "input_ids" not in sample:
            raise ExportError(f"a sample for generation needs input_ids, but has {list(sample)}")
        if "pixel_values" in sample:
            return {"prompt": sample["input_ids"], "source": sample}
        sample = sample["input_ids"]
    ids = dtypes.to_numpy(sample) if dtypes.is_torch_tensor(sample) else np.atleast_1d(sample)
    return {"prompt": ids[..., : min(_LENGTH, notes.max_length // 2)]}


def _made_up(notes: Notes, vocabulary: int, encode: Signature | None) -> Iterator[Start]:
    """Yield random starts. Most tokenizers put their common words first, and their special tokens last."""
    random = np.random.default_rng(0)
    common = max(vocabulary // 4, 1)
    for number in itertools.count():
        if encode:
            dim = encode.sizes.dims.get(SOURCE_LENGTH)
            length = dim.nearest(_SOURCE) if dim else int(encode.inputs[0].shape[-1])
            yield {
                "prompt": None,
                "source": [*random.integers(common, size=length - 1), *(notes.stop or [0])[:1]],
            }
        else:  # some models need their first token, and others are used without it
            word = random.integers(common)
            yield {
                "prompt": [word]
                if notes.first not in range(vocabulary) or number % 4 == 3
                else [notes.first, word]
            }


def _write(starts: Sequence[Start], length: int, notes: Notes, model: TFLiteModel) -> None:
    for number in range(_TEXTS):
        start = starts[number * len(starts) // _TEXTS]
        used = (
            len(notes.start) + _WHISPERS_TOKENS if start["prompt"] is None else np.shape(start["prompt"])[-1]
        )
        count = max(min(length, notes.max_length - used), 1)
        with progress(f"writing sample {number + 1} of {_TEXTS}"):
            generate(model, **start, max_new_tokens=count, stop=(), temperature=1.0, seed=number)
