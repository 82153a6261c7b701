"""Observations and state over ranges that are too wide for a path, or a check, at each size."""

from tests.generated import observations, state
from tests.generated.grammar import expanded

_CONSTANTS = {"constant": ["<small>", "17", "64", "255", "1000", "2047"]}


def layers(random):
    """Return the lines of each submodule."""
    grammars = random.choices(
        [observations.GRAMMAR, observations.GRAMMAR, state.GRAMMAR], k=random.randint(1, 3)
    )
    return [expanded(grammar | _CONSTANTS, "statement", random) for grammar in grammars]
