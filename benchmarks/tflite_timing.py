"""Timing .tflite files side by side on the stock interpreter."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter

from hlo_export.runtime.litert.logs import quiet

_LOADS = 4
_LEAST_ROUNDS = 2  # for each load
_BURST = 3  # calls in a row, of which the first only refills the caches and wakes the threads


class Timed:
    """A loaded file with one output, which has run once."""

    def __init__(self, path: Path, inputs: Sequence[torch.Tensor], threads: int) -> None:
        # The CPU time of one thread is its latency, whatever else the machine runs.
        self._clock = time.process_time if threads == 1 else time.perf_counter
        with quiet():
            self._interpreter = interpreter = Interpreter(str(path), num_threads=threads)
            self.feed(inputs)
        self.call()
        self.output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    def feed(self, inputs: Sequence[torch.Tensor]) -> None:
        """Size the interpreter for these inputs."""
        details = self._interpreter.get_input_details()
        self._feeds = [
            (d["index"], x.numpy().astype(d["dtype"])) for d, x in zip(details, inputs, strict=True)
        ]
        for index, array in self._feeds:
            self._interpreter.resize_tensor_input(index, array.shape, strict=True)
        self._interpreter.allocate_tensors()

    def call(self) -> float:
        start = self._clock()
        for index, array in self._feeds:
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return self._clock() - start

    def error(self, expected: torch.Tensor) -> float:
        return float(np.linalg.norm(self.output - expected.numpy()) / expected.norm())

    def best_of_burst(self) -> float:
        return min(self.call() for _ in range(_BURST))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def compare(
    load_ours: Callable[[], Timed], load_theirs: Callable[[], Timed], seconds: float
) -> tuple[float, float]:
    """Our median time, and the median ratio of the two over rounds that alternate which goes first.

    Where an interpreter's memory lies moves its time by some percent, so each is loaded several times.
    """
    rounds: list[tuple[float, float]] = []
    for turn in range(_LOADS):
        loaded = {load: load() for load in (load_ours, load_theirs)[:: (-1) ** turn]}
        least, end = len(rounds) + _LEAST_ROUNDS, time.perf_counter() + seconds / _LOADS
        while len(rounds) < least or time.perf_counter() < end:
            times = {load: loaded[load].best_of_burst() for load in list(loaded)[:: (-1) ** len(rounds)]}
            rounds.append((times[load_ours], times[load_theirs]))
        del loaded
    return statistics.median(a for a, _ in rounds), statistics.median(a / b for a, b in rounds)
