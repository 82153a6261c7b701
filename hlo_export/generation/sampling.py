"""Picking the next token from its logits."""

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import ExportError
from hlo_export.generation import settings as known


def picker(
    settings: Mapping[str, Any],
    prompt: Sequence[int],
    count: int,
    stop: Collection[int],
    source: np.ndarray | None,
    seed: int | None,
) -> Callable[[np.ndarray, Sequence[int]], int]:
    """Return a function of the logits and the text so far. Plain greedy decoding never imports torch."""
    samples = settings.get("do_sample")
    others = known.in_effect(settings, {**known.SCORING, **(known.MORE_SAMPLING if samples else {})})
    suppress = others.pop("suppress_tokens", ())
    if (samples or others) and all(map(importlib.util.find_spec, ("torch", "transformers"))):
        from hlo_export.generation.processors import Processed

        return Processed(settings, prompt, count, stop, source, seed)
    if others:
        raise ExportError(
            f"{', '.join(others)} needs transformers\n"
            f"  fix: pip install 'hlo-export[generation]', or pass {min(others)}=None to go without it"
        )
    temperature = settings.get("temperature", 1.0) if samples else 0
    sampler = Sampler(temperature, settings.get("top_k") or None, settings.get("top_p"), seed, suppress)
    return lambda logits, text: sampler(logits)


def likeliest(logits: np.ndarray) -> int:
    if not np.isfinite(logits[best := int(logits.argmax())]):
        raise ExportError(f"the model's largest logit is {logits[best]}")
    return best


class Sampler:
    """Greedy at a temperature of 0. Otherwise that, `top_k` and `top_p` apply in this order."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        suppress: Sequence[int],
    ) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator, self._suppress = np.random.default_rng(seed), np.array(suppress, int)

    def __call__(self, logits: np.ndarray) -> int:
        if self._suppress.size:
            logits = np.where(np.isin(np.arange(len(logits)), self._suppress), -np.inf, logits)
        best = likeliest(logits)
        if not self._temperature:
            return best
        order = np.argsort(-logits, kind="stable")[: self._top_k]
        weights = np.exp((logits[order].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None:
            count = np.searchsorted(np.cumsum(weights), self._top_p * weights.sum()) + 1
            order, weights = order[:count], weights[:count]
        return int(self._generator.choice(order, p=weights / weights.sum()))
