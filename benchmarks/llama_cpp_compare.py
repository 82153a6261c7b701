"""SmolLM2 in int8 and int4, beside llama.cpp's Q8_0 and Q4_0, on one thread and in CPU time. Prints Markdown.

python -m benchmarks.llama_cpp_compare --peer FOLDER_THAT_THE_MAKE_TARGET_FILLS
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks import decoders
from benchmarks.decoders import Decoder
from benchmarks.tflite_timing import print_table

_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER_OF = {"dynamic_int8": "Q8_0", "dynamic_int4": "Q4_0", "dynamic_int4_per_channel": "Q4_0"}
_PROMPTS, _NEW, _CAPACITY = (32, 1024), 24, 1280
_PAGES, _PAGE, _GIVEN = 4, 256, 2  # perplexity is that of each page's tokens after those given
_WORST_PERPLEXITY = 1.5  # over float's. Beyond it, a file's speed would mean nothing

Figures = dict[str, float]


def _files(folder: Path, peer: Path) -> dict[str, Path]:
    """Return each file by its mode, and make those that `folder` lacks, with each side's own tools."""
    files = {mode: folder / f"{mode}.tflite" for mode in _PEER_OF}
    for mode, path in files.items():
        if not path.exists():
            export = [sys.executable, "-m", "hlo_export", "export", _CHECKPOINT, "--task=generation"]
            export += [f"--quantize={mode}", f"--max-length={_CAPACITY}", "-o", str(path)]
            subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    files |= {kind: folder / f"{kind}.gguf" for kind in _PEER_OF.values()}
    if not all(path.exists() for path in files.values()):
        checkpoint = Path(transformers.utils.cached_file(_CHECKPOINT, "config.json")).parent
        script, exact = peer / "source/vendor/llama.cpp/convert_hf_to_gguf.py", folder / "float.gguf"
        convert = [sys.executable, script, checkpoint, "--outtype=f32", "--outfile", exact]
        subprocess.run(convert, check=True, env=os.environ | {"PYTHONPATH": str(peer / "packages")})
        for kind in set(_PEER_OF.values()):
            decoders.quantize_gguf(exact, files[kind], kind)
        exact.unlink()
    return files


def _texts() -> tuple[list[list[int]], list[int]]:
    """Return some pages of Python's manual, and one long text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_CHECKPOINT)
    pages = [tokenizer(" ".join(text.split())).input_ids for _, text in sorted(topics.items())]
    pages = [page for page in pages if len(page) >= _PAGE]
    return [page[:_PAGE] for page in pages[-_PAGES:]], max(pages, key=len)[: max(_PROMPTS) + _NEW + 1]


def _loss(decoder: Decoder, text: Sequence[int], given: int) -> float:
    decoder.clear()
    logits = np.stack([decoder.logits_after(text[:end]).copy() for end in range(given, len(text))])
    return float(torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(text[given:])))


@torch.no_grad()
def _perplexities(
    loaded: Mapping[str, Sequence[Decoder]], pages: Sequence[Sequence[int]], long: Sequence[int]
) -> Figures:
    """Return each file's perplexity over PyTorch's. Exits if it is far off, here or after a long prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(_CHECKPOINT, dtype=torch.float32)

    def float_loss(text: Sequence[int], given: int) -> float:
        logits = model(torch.tensor([text[:-1]]), logits_to_keep=len(text) - given).logits[0]
        return float(torch.nn.functional.cross_entropy(logits, torch.tensor(text[given:])))

    on_pages = statistics.mean(float_loss(page, _GIVEN) for page in pages)
    on_long = float_loss(long, max(_PROMPTS))
    found = {}
    for name, variants in loaded.items():
        found[name] = np.exp(statistics.mean(_loss(variants[0], page, _GIVEN) for page in pages) - on_pages)
        after_long = max(np.exp(_loss(each, long, max(_PROMPTS)) - on_long) for each in variants)
        if not (found[name] < _WORST_PERPLEXITY and after_long < 2 * _WORST_PERPLEXITY):  # on fewer tokens
            sys.exit(
                f"{name} has {found[name]:.2f} of float's perplexity, and {after_long:.2f} on a long text"
            )
    return found


def _times(decoder: Decoder, text: Sequence[int]) -> Figures:
    """Both sides get the same tokens, one at a time, so that neither gains by drafting."""
    found = {}
    for length in _PROMPTS:
        start = time.process_time()
        decoder.clear()
        decoder.logits_after(text[:length]).argmax()
        middle = time.process_time()
        for end in range(length + 1, length + 1 + _NEW):
            decoder.logits_after(text[:end]).argmax()
        found[f"Prefill of {length}, ms"] = 1e3 * (middle - start)
        found[f"A token after {length}, ms"] = 1e3 * (time.process_time() - middle) / _NEW
    return found


def _start(path: Path, peer: Path) -> Figures:
    command = [sys.executable, "-m", "benchmarks.decoders", str(path), str(peer)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _interleaved(
    names: Sequence[str], measure: Callable[[str], Figures], rounds: int
) -> dict[str, list[Figures]]:
    found: dict[str, list[Figures]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[:: (-1) ** turn]:
            found[name].append(measure(name))
    return found


def _rows(found: Mapping[str, Sequence[Figures]]) -> list[list[str]]:
    """Each of our cells has the median of its ratios to the peer's, and then its own median."""
    rows = []
    for figure in next(iter(found.values()))[0]:
        cells = [figure]
        for name, rounds in found.items():
            own = [each[figure] for each in rounds]
            cell = f"{statistics.median(own):.{1 if max(own) < 100 else 0}f}"
            if name in _PEER_OF:
                ratios = [
                    ours / theirs[figure] for ours, theirs in zip(own, found[_PEER_OF[name]], strict=True)
                ]
                cell = f"{statistics.median(ratios):.2f} ({cell})"
            cells.append(cell)
        rows.append(cells)
    return rows


def main(folder: Path, peer: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    print(f"llama.cpp's build: {decoders.use_llama_cpp(peer)}\n")
    files = _files(folder, peer)
    loaded = {name: decoders.variants(path, _CAPACITY) for name, path in files.items()}
    pages, long = _texts()
    perplexities = _perplexities(loaded, pages, long)

    def best_times(name: str) -> Figures:
        tried = [_times(decoder, long) for decoder in loaded[name]]
        return {figure: min(each[figure] for each in tried) for figure in tried[0]}

    names = list(files)
    rows = [
        ["File, MB", *(f"{path.stat().st_size / 1e6:.0f}" for path in files.values())],
        ["Perplexity over float's", *(f"{perplexities[name]:.2f}" for name in names)],
        *_rows(_interleaved(names, best_times, rounds)),
        *_rows(_interleaved(names, lambda name: _start(files[name], peer), rounds)),
    ]
    print_table(["", *(f"`{name}`" for name in names)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, required=True, help="the folder with llama.cpp's source and build"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the files; those that it has are used again")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (given.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        main((given.keep or Path(temporary)).absolute(), given.peer.absolute(), given.rounds)
