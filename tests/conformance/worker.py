"""The process that runs samples. It reads jobs and writes events as JSON lines, and may die at any time."""

import dataclasses
import json
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .gradients import differentiated
from .samples import Sample, deterministic_samples, entries
from .spellings import spellings
from .sweep import GRADIENTS, SPELLINGS, gradient_samples
from .verdicts import GradientTrial, NotCaptured, Trial

_SECONDS_PER_STEP = 120
_UNCAPTURED_TRIES = 4
# Their inputs stay valid when cut down, but not when extended by random values.
_STRUCTURED = re.compile("cholesky|lu_solve|lu_unpack")

Pool = list[tuple[int, Sample]]


def _events(
    name: str, dtype: str, seed: int, samples: int, targets: list[str], done: list[list[Any]]
) -> Iterator[dict[str, Any]]:
    """Each step is announced first, so that a crash can be blamed on it. Steps in `done` are left out."""
    pool = deterministic_samples(name, getattr(torch, dtype), seed)
    info = entries(getattr(torch, dtype))[name]
    if consumers := [target for target in targets if target not in (SPELLINGS, *GRADIENTS)]:
        yield from _sample_events(name, pool, samples, consumers, done)
    if SPELLINGS in targets:
        yield from _spelling_events(info, pool, done)
    if (consumers := [target for target in targets if target in GRADIENTS]) and info.supports_autograd:
        steps = ((number, step) for number, sample in pool if (step := differentiated(sample)))
        yield from _sample_events(name, steps, gradient_samples(samples), consumers, done)


def _spelling_events(info: Any, pool: Pool, done: list[list[Any]]) -> Iterator[dict[str, Any]]:
    """For the first sample that is captured."""
    for number, sample in pool[:_UNCAPTURED_TRIES]:
        for spelling, spelt in spellings(info, sample):
            step = {"sample": f"{number}, {spelling}", "call": str(spelt), "target": SPELLINGS}
            if [step["sample"], SPELLINGS] in done:
                continue
            yield step
            try:
                verdict = Trial(spelt, always_counts=spelt is not sample).verdict("xla")
            except NotCaptured:
                break
            yield step | dataclasses.asdict(verdict)
            if spelt is sample and verdict.outcome != "passes":
                return
        else:
            return


def _sample_events(
    name: str, pool: Iterable[tuple[int, Sample]], samples: int, targets: list[str], done: list[list[Any]]
) -> Iterator[dict[str, Any]]:
    kind = GradientTrial if targets[0] in GRADIENTS else Trial
    tried = uncaptured = 0
    for number, sample in pool:
        steps = [
            {"sample": number, "call": str(sample), "target": t} for t in targets if [number, t] not in done
        ]
        try:
            trial = None
            for step in steps:
                yield step
                grows = tried % 2 == 1 and not _STRUCTURED.search(name)
                trial = trial or kind(sample, grow_first=grows)
                yield step | dataclasses.asdict(trial.verdict(GRADIENTS.get(step["target"], step["target"])))
            tried += 1
        except NotCaptured:
            uncaptured += 1
        if tried == samples or uncaptured == max(samples, _UNCAPTURED_TRIES):
            return


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # native libraries print too
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for line in sys.stdin:
        for event in _events(**json.loads(line)):
            signal.alarm(_SECONDS_PER_STEP)
            print(json.dumps(event), file=channel)
        signal.alarm(0)
        print("null", file=channel)


if __name__ == "__main__":
    main()
