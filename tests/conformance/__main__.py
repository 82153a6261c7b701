"""Compare PyTorch's OpInfo samples with their exports, and their gradients, on XLA and LiteRT."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

import torch

from . import table
from .samples import entries
from .sweep import (
    GAPS,
    OUTCOMES,
    ROOT,
    SAMPLES,
    TARGETS,
    Result,
    Sweep,
    describe,
    known_gaps,
    standings,
)

Results = dict[str, list[Result]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default=".*", help="a regular expression for the entries' names"
    )
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="the most samples for each entry")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples and their values")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--resume",
        action="store_true",
        help="keep the entries that passed in the last run with these settings",
    )
    parser.add_argument("--update", action="store_true", help="rewrite known_gaps.json and docs/operators.md")
    return parser


def _journal(settings: dict[str, object]) -> Path:
    words = re.findall(r"\w+", str(list(settings.values())))
    path = ROOT / "build" / "conformance" / f"{'-'.join(words)}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def _collect(sweep: Sweep, names: list[str], resume: bool) -> Results:
    journal = _journal(sweep.settings)
    earlier = dict(map(json.loads, journal.read_text().splitlines())) if resume else {}
    found = {}
    with sweep, journal.open("a", buffering=1) as lines:
        for name in names:
            if earlier.get(name) and all(result["outcome"] == "passes" for result in earlier[name]):
                found[name] = earlier[name]
                continue
            found[name] = sweep.run(name)
            print(json.dumps([name, found[name]]), file=lines)
            for result in found[name]:
                if result["outcome"] != "passes":
                    print(describe(name, result), flush=True)
    return {name: results for name, results in found.items() if results}


def _gaps(found: Results, target: str) -> dict[str, str]:
    outcomes = standings(found, target)
    return {name: result["detail"] for name, result in outcomes.items() if result["outcome"] == "refused"}


def _surprises(found: Results, target: str) -> list[str]:
    """Known gaps are strict: closing one fails the sweep too, until the list is updated."""
    known, seen = known_gaps()[target].keys() & found.keys(), _gaps(found, target).keys()
    return [f"{name} is newly refused on {target}" for name in sorted(seen - known)] + [
        f"{name} is no longer refused on {target}" for name in sorted(known - seen)
    ]


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    sweep = Sweep(options.dtype, options.seed, options.samples, options.targets)
    standard = sweep.settings == Sweep().settings
    if options.update and not (standard and options.pattern == parser.get_default("pattern")):
        parser.error("--update needs the whole sweep with its default settings")
    names = [name for name in entries(getattr(torch, options.dtype)) if re.fullmatch(options.pattern, name)]
    found = _collect(sweep, names, options.resume)
    if options.update:
        GAPS.write_text(json.dumps({target: _gaps(found, target) for target in TARGETS}, indent=1) + "\n")
        (ROOT / "docs" / "operators.md").write_text(table.page(names, found))
    surprises = [line for target in TARGETS for line in _surprises(found, target)] if standard else []
    print(*surprises, f"{len(found)} of {len(names)} entries are deterministic and captured", sep="\n")
    faults = len(surprises)
    for target in options.targets:
        counts = Counter(result["outcome"] for result in standings(found, target).values())
        share = counts["passes"] / max(counts.total(), 1)
        print(
            f"{target}: {share:.1%} pass;", ", ".join(f"{outcome} {counts[outcome]}" for outcome in OUTCOMES)
        )
        faults += counts["wrong"] + counts["crashes"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
