"""How many of transformers' model types convert: `python -m tests.architectures.sweep --count 80`.

docs/models.md gives the method. The exit status is 1 if a file is wrong, or an export crashes.
"""

import argparse
import collections
import copy
import multiprocessing
import random
import resource
import sys
import time
import warnings

import torch
import transformers as hf
from torch.export import Dim
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import hlo_export
from lowering.aten.internals import pytree
from tests.architectures.miniatures import SIZES, Miniature

_MOST_SECONDS = 60  # of the CPU, for all the work on one model
_NOT_BUILT = "not built"


def _shapes(inputs):
    tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
    return {(name, axis): size for name, x in tensors.items() for axis, size in enumerate(x.shape)}


def _declared(miniature):
    """Return the range of each size that eager lets vary, and `dynamic_shapes` for those."""
    example = miniature.inputs({})
    ranges, axes, usual = {}, {}, _shapes(example)
    for name, (_, options) in SIZES.items():
        for low, high, step in options:
            probes = [low, low + 2 * step] + [high] * (name in ("tokens", "targets"))  # past their tables
            if not low <= miniature.sizes[name] <= high or miniature.sizes[name] % step:
                continue
            try:
                shapes = _shapes(miniature.inputs({name: probes[1]}))
            except Exception:
                continue
            changed = [axis for axis in usual if shapes[axis] != usual[axis]]
            if changed and not any(miniature.error_at({name: size}) for size in probes):
                ranges[name] = range(low, high + 1, step)
                dim = Dim(name, min=low // step, max=high // step)
                for axis in changed:
                    is_own = axis not in axes and shapes[axis] == probes[1]
                    axes[axis] = (step * dim if step > 1 else dim) if is_own else Dim.DYNAMIC(max=4096)
                break
    return ranges, {
        key: {i: dim for (name, i), dim in axes.items() if name == key} or None for key in example
    }


def _difference(got, wanted):
    got, wanted = ([x for x in pytree.tree_leaves(tree) if torch.is_tensor(x)] for tree in (got, wanted))
    try:
        for ours, theirs in zip(got, wanted, strict=True):
            usual = theirs[theirs.abs() < 1e30] if theirs.is_floating_point() else []  # not a mask's
            scale = float(usual.abs().max()) if len(usual) else 0
            torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-3 * scale, equal_nan=True)
    except (AssertionError, ValueError) as error:
        return str(error)
    return ""


@torch.no_grad()
def _is_random(miniature):
    inputs = miniature.inputs({})
    return bool(_difference(*(miniature.model(**copy.deepcopy(inputs)) for _ in range(2))))


def verdicts(kind):
    """Yield pairs of a verdict and its reason. Each holds unless the process lives to yield the next."""
    yield _NOT_BUILT, "eager takes too long"
    torch.manual_seed(0)
    try:
        miniature = Miniature(kind)
    except ValueError as error:
        yield _NOT_BUILT, str(error)
        return
    ranges, shapes = _declared(miniature)
    if not ranges:
        yield _NOT_BUILT, "no size can vary"
        return
    if _is_random(miniature):
        yield _NOT_BUILT, "its result is random"
        return
    eager, example = copy.deepcopy(miniature.model), miniature.inputs({})
    yield "crashes", f"it aborts, or takes over {_MOST_SECONDS} s"
    start = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore"):
            program = hlo_export.export_to_stablehlo(miniature.model, (), example, dynamic_shapes=shapes)
            seconds = time.process_time() - start
            converted = hlo_export.to_tflite(program)
    except hlo_export.ExportError as error:
        yield "refused", str(error)
        return
    for limit in converted.signature.limits:
        sizes = {name: n * ranges[name].step for name, n in (limit.fails_at or {}).items() if name in ranges}
        if not miniature.error_at(sizes):
            yield "limited", str(limit)
            return
    rng = random.Random(kind)
    for pick in (min, rng.choice, rng.choice):
        sizes = {name: pick(values) for name, values in ranges.items()}
        try:
            inputs = miniature.inputs(sizes)
            with torch.no_grad():
                wanted = eager(**copy.deepcopy(inputs))
        except Exception:  # these sizes do not go together
            continue
        if difference := _difference(converted(**inputs), wanted):
            yield "differs", f"at {sizes}: {difference}"
            return
    yield "converts", f"in {seconds:.1f} s, for any {', '.join(ranges)}"


def _send_verdicts(kind, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    for verdict, reason in verdicts(kind):
        pipe.put((verdict, " ".join(reason.split())[:300]))


def _judged_in_a_child(kind):
    context = multiprocessing.get_context("fork")
    pipe = context.SimpleQueue()
    child = context.Process(target=_send_verdicts, args=(kind, pipe))
    child.start()
    child.join()
    verdict, reason = pipe.get()
    while not pipe.empty():
        verdict, reason = pipe.get()
    print(f"{kind}: {verdict}: {reason}", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, in place of a sample")
    parser.add_argument("--count", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kinds = options.kinds or random.Random(options.seed).sample(sorted(MODEL_MAPPING_NAMES), options.count)
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    collections.deque(verdicts("bert"), 0)  # so that the children need not import anything
    counts = collections.Counter(map(_judged_in_a_child, kinds))
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["differs"] or counts["crashes"])


if __name__ == "__main__":
    sys.exit(main())
