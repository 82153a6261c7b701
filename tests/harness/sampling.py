"""Which cases `make test` runs. The sample follows the commit, so that over time every case is run."""

import collections
import os
import random
import re
import subprocess
from pathlib import Path

_FORM = re.compile(r"(.*[\[-])(polymorphic|padded|bounded)\]")


def seed_of(tree):
    """Return `TEST_SEED` if that is set, or else the start of the commit's hash, or "0" without a commit."""
    if seed := os.environ.get("TEST_SEED"):
        return seed
    try:
        git = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=tree, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return "0"
    return git.stdout[:8]


SEED = seed_of(Path(__file__).parent)


def _all_but_one_in(step, items, key):
    """Return what is left of `items` without each `step`-th one. `key` decides where that starts."""
    start = random.Random(key).randrange(min(step, len(items)))
    return [item for place, item in enumerate(items) if place % step != start]


def unpicked(items, seed):
    """Return the tests that the sample leaves out.

    It takes one StableHLO form of a case that has all three, and then some cases of each `sampled` test.
    Each choice has a generator of its own, so a file gets the same sample alone as in the whole suite.
    """
    quick = [item for item in items if not item.get_closest_marker("slow")]
    left_out = set()

    forms = collections.defaultdict(list)
    for item in quick:
        if found := _FORM.fullmatch(item.nodeid):
            forms[found[1]].append(item)
    for case, group in forms.items():
        if len(group) == 3:
            left_out.update(_all_but_one_in(3, group, f"{seed} form of {case}"))

    cases = collections.defaultdict(list)
    for item in quick:
        if item.get_closest_marker("sampled") and item not in left_out:
            cases[item.nodeid.partition("[")[0]].append(item)
    for test, group in cases.items():
        step = group[0].get_closest_marker("sampled").kwargs.get("one_in", 3)
        left_out.update(_all_but_one_in(step, group, f"{seed} cases of {test}"))
    return left_out
