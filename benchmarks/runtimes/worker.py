"""One model on one runtime, in a process of its own, so that its memory is its own."""

import ctypes
import gc
import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.runtimes.loaders import RUNTIMES

CALL = "call.npz"  # in a model's folder: the inputs, and then eager's output
_BURST = 3  # calls in a row, of which the first only refills the processor's caches


class Worker:
    """Starts the process, which loads the file and runs it once."""

    def __init__(self, runtime: str, folder: Path) -> None:
        self._log = folder / f"{runtime}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, runtime, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"HLO_EXPORT_CACHE": str(folder / "hlo-export-cache")},
                text=True,
            )
        self.first_milliseconds, self.error = self._answer()

    def milliseconds(self) -> float:
        print(file=self._process.stdin, flush=True)
        return self._answer()[0]

    def finish(self) -> float:
        """End the process, and return the megabytes that the model held."""
        self._process.stdin.close()
        (megabytes,) = self._answer()
        self._process.wait()
        return megabytes

    def _answer(self) -> list[float]:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"{self._log} ends with:\n{self._log.read_text()[-2000:]}")
        return json.loads(line)


def _private_megabytes() -> float:
    """Return the memory that no file backs, less what is only waiting to be freed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _serve(name: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes print
    runtime = RUNTIMES[name]
    modules = [importlib.import_module(module) for module in runtime.modules]
    *inputs, expected = np.load(folder / CALL).values()
    baseline = _private_megabytes()

    start = time.process_time()
    run = runtime.load(modules[-1], folder / f"model{runtime.suffix}")
    output = run(inputs)
    first = time.process_time() - start
    error = np.inf
    if output.shape == expected.shape:
        error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
    del output
    print(json.dumps([1e3 * first, float(error)]), file=answers)

    def timed() -> float:
        start = time.process_time()
        run(inputs)
        return time.process_time() - start

    for _ in sys.stdin:
        print(json.dumps([1e3 * min(timed() for _ in range(_BURST))]), file=answers)
    print(json.dumps([_private_megabytes() - baseline]), file=answers)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
