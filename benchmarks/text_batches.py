"""The time of a padded batch of texts in `TFLiteModel`, over that of one call of the same file.

python -m benchmarks.text_batches FILE.tflite

The file is for embedding or text classification.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hlo_export import TFLiteModel

ROUNDS = 9
LENGTHS = {
    "16 texts of 8 to 128 tokens": np.linspace(8, 128, 16),
    "the same, most of them short": np.geomspace(8, 128, 16),
    "32 texts of 4 to 32 tokens": np.linspace(4, 32, 32),
    "8 texts of 128 tokens": np.full(8, 128),
}


def seconds(call: Callable[[], Any]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(model: TFLiteModel, lengths: np.ndarray) -> str:
    random = np.random.default_rng(0)
    mask = (np.arange(lengths.max()) < random.permutation(lengths)[:, None]).astype(np.int64)
    inputs = [random.integers(1000, 20000, mask.shape) * mask, mask, mask * 0][: len(model.signature.inputs)]
    bare = model.file.runner()

    def whole() -> np.ndarray:
        return bare.run("serving_default", model.feed(inputs))[model.output_names[0]]

    error = np.abs(model.run(*inputs)[0] - whole()).max()
    ratio = statistics.median(seconds(lambda: model.run(*inputs)) / seconds(whole) for _ in range(ROUNDS))
    return f"{1 - mask.mean():.0%} | {ratio:.2f} | {error:.0e}"


def main() -> None:
    model = TFLiteModel.load(sys.argv[1])
    print("| Batch | Padding | Over one call | Largest difference |\n|---|---|---|---|")
    for name, lengths in LENGTHS.items():
        print(f"| {name} | {compare(model, lengths.astype(int))} |", flush=True)


if __name__ == "__main__":
    main()
