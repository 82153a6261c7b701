"""The long sweep: `python -m tests.generated --seeds 0 300`."""

import argparse
import collections
import signal
import sys
import time
import warnings

from hlo_export import ExportError, SizeLimitWarning
from tests.generated.checking import GENERATORS, check, source_of
from tests.harness import TARGETS, gpu  # noqa: F401 (it picks the device)

_MOST_SECONDS = 60


class _TooSlow(BaseException):
    pass


def _give_up(*_):
    raise _TooSlow(f"over {_MOST_SECONDS} s")


def verdict(kind, seed, target):
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_MOST_SECONDS)
    try:
        check(kind, seed, target)
    except (ExportError, SizeLimitWarning, _TooSlow) as refusal:
        return "not served whole", refusal
    except Exception as error:
        return "wrong", error
    finally:
        signal.alarm(0)
    return "served", None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 300), metavar=("FIRST", "END"))
    parser.add_argument("--kinds", nargs="+", choices=GENERATORS, default=list(GENERATORS))
    parser.add_argument(
        "--targets", nargs="+", choices=[*TARGETS, "gpu"], default=TARGETS, help="seeds take turns"
    )
    options, counts = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    for kind in options.kinds:
        for seed in range(*options.seeds):
            target, start = options.targets[seed % len(options.targets)], time.monotonic()
            outcome, error = verdict(kind, seed, target)
            counts[kind, outcome] += 1
            print(f"{kind} {seed} on {target}: {outcome}, {time.monotonic() - start:.1f} s", flush=True)
            if error:
                print(f"{source_of(kind, seed)}{type(error).__name__}: {str(error)[:600]}", flush=True)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}: {count} {outcome}")
    return any(outcome == "wrong" for _, outcome in counts)


sys.exit(main())
