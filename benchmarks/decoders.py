"""A .tflite file and a .gguf file behind one interface.

`python -m benchmarks.decoders FILE PEER` prints what loading one costs in a fresh process, as JSON.
"""

import ctypes
import importlib
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

_PROMPT, _NEW = 32, 16
_LEAST_CAPACITY = 256  # llama.cpp fills its whole cache at once, and takes none that is smaller


class Decoder(Protocol):
    def clear(self) -> None:
        """Start a new text."""

    def logits_after(self, text: Sequence[int]) -> np.ndarray:
        """Return those of the next token. `text` continues that of the last call."""


def _llama() -> Any:
    return importlib.import_module("llama_cpp")


def use_llama_cpp(peer: Path) -> str:
    """Import the bindings in that folder, and return the processor's features that its build uses."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(peer / "build/bin")
    sys.path += [str(peer / "source"), str(peer / "packages")]
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    _llama().llama_backend_init()
    return _llama().llama_print_system_info().decode()


def quantize_gguf(source: Path, target: Path, kind: str) -> None:
    """Do what llama-quantize does by default."""
    options = _llama().llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(_llama(), f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    if _llama().llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        sys.exit(f"llama.cpp cannot make {target}")


class LlamaCpp:
    """Its C interface, with its defaults but for the threads, the capacity and flash attention."""

    def __init__(self, path: Path, capacity: int, *, flash_attention: bool) -> None:
        self._api = api = _llama()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, 1, 1
        options.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(model, options)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._length = 0

    def clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._length = 0

    def logits_after(self, text: Sequence[int]) -> np.ndarray:
        new = text[self._length :]
        tokens = (ctypes.c_int32 * len(new))(*new)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(tokens, len(new))):
            sys.exit("llama_decode failed")
        self._length = len(text)
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))


class Ours:
    """The steps that `generate` takes."""

    def __init__(self, path: Path) -> None:
        from hlo_export import TFLiteModel
        from hlo_export.generation.decoding import steps_of

        self._steps = steps_of(TFLiteModel.load(path))
        self.clear()

    def clear(self) -> None:
        from hlo_export.generation.decoding import Session

        self._session = Session(self._steps, None)

    def logits_after(self, text: Sequence[int]) -> np.ndarray:
        return self._session.logits_after(text)


def variants(path: Path, capacity: int) -> list[Decoder]:
    """llama.cpp's flash attention wins at some lengths and loses at others, so both are timed."""
    if path.suffix == ".tflite":
        return [Ours(path)]
    return [LlamaCpp(path, capacity, flash_attention=is_on) for is_on in (True, False)]


def _private_megabytes() -> float:
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def _cost_of_start(path: Path, peer: Path) -> dict[str, float]:
    """Imports count for neither side."""
    if path.suffix == ".gguf":
        use_llama_cpp(peer)
    else:
        for module in ("compiled_model", "interpreter"):
            importlib.import_module(f"ai_edge_litert.{module}")
        importlib.import_module("hlo_export.tflite")
        importlib.import_module("hlo_export.generation.decoding")
    before, start = _private_megabytes(), time.process_time()
    decoder = LlamaCpp(path, _LEAST_CAPACITY, flash_attention=True) if path.suffix == ".gguf" else Ours(path)
    text = list(range(100, 100 + _PROMPT))
    text.append(int(decoder.logits_after(text).argmax()))
    seconds = time.process_time() - start
    for _ in range(_NEW):
        text.append(int(decoder.logits_after(text).argmax()))
    return {
        "Loading and the first token, ms": 1e3 * seconds,
        "Private memory, MB": _private_megabytes() - before,
    }


if __name__ == "__main__":
    print(json.dumps(_cost_of_start(*map(Path, sys.argv[1:]))))
