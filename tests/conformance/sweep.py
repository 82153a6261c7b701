"""Running entries in a worker process that is restarted when it dies."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
GAPS = Path(__file__).with_name("known_gaps.json")
SPELLINGS = "spellings"  # XLA again, for the other ways to write one sample
GRADIENTS = {"xla-gradients": "xla", "tflite-gradients": "tflite"}  # with the consumer that each runs on
TARGETS = ("xla", "tflite", "gpu", SPELLINGS, *GRADIENTS)
OUTCOMES = ("passes", "refused", "wrong", "crashes")  # from best to worst
SAMPLES = 3

Result = dict[str, Any]  # of one sample on one target


def gradient_samples(samples: int) -> int:
    """Fewer than of the forward pass, since each is exported twice."""
    return max(samples - 1, 1)


class Sweep:
    def __init__(
        self, dtype: str = "float32", seed: int = 0, samples: int = SAMPLES, targets: Sequence[str] = TARGETS
    ) -> None:
        self.settings = {"dtype": dtype, "seed": seed, "samples": samples, "targets": list(targets)}
        self._worker: subprocess.Popen[str] | None = None

    def __enter__(self) -> "Sweep":
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        return self

    def __exit__(self, *error: object) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.communicate()
        self._log.close()

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-m", "tests.conformance.worker"]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=self._log, text=True)

    def run(self, name: str) -> list[Result]:
        """The results of an entry. There are none if it is random, or if torch.export cannot capture it."""
        results: list[Result] = []
        while True:
            worker = self._worker = self._worker or self._start()
            assert worker.stdin and worker.stdout
            done = [[result["sample"], result["target"]] for result in results]
            print(json.dumps({"name": name, "done": done, **self.settings}), file=worker.stdin, flush=True)
            step = None
            for event in map(json.loads, worker.stdout):
                if event is None:
                    return results
                step = None if "outcome" in event else event
                results += [] if step else [event]
            worker.communicate()
            self._worker = None
            self._log.seek(0)
            detail = f"the worker ended with status {worker.returncode}: {self._log.read()[-500:]}"
            if step is None:
                raise RuntimeError(f"while making the samples of {name}, {detail}")
            results.append(step | {"outcome": "crashes", "detail": detail, "resized": False})


def worst(results: Sequence[Result], target: str) -> Result | None:
    """The result that stands for an entry on `target`, or None if it is not counted there."""
    own = [result for result in results if result["target"] == target]
    return max(own, key=lambda result: (OUTCOMES.index(result["outcome"]), result["resized"]), default=None)


def standings(found: Mapping[str, Sequence[Result]], target: str) -> dict[str, Result]:
    """The `worst` result of each entry that is counted on `target`."""
    return {name: result for name in sorted(found) if (result := worst(found[name], target))}


def describe(name: str, result: Result) -> str:
    place = f"{name} on {result['target']}, sample {result['sample']} {result['call']}"
    return f"{result['outcome']}: {place}\n    {result['detail']}"


def known_gaps() -> dict[str, dict[str, str]]:
    """For each target, the entries that it refuses, with the reason that it gives."""
    return json.loads(GAPS.read_text())
