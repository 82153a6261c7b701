"""docs/operators.md, from the results of a sweep."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from tests.harness import gpu

from .sweep import (
    GRADIENTS,
    OUTCOMES,
    SAMPLES,
    SPELLINGS,
    TARGETS,
    Result,
    gradient_samples,
    standings,
    worst,
)
from .verdicts import FLOAT32_TOLERANCE, ROUNDING_ALLOWANCE

_TITLES = {"xla": "XLA", "tflite": "TFLite", "gpu": "GPU", SPELLINGS: "Spellings"}
_TITLES |= {target: f"{_TITLES[consumer]} gradients" for target, consumer in GRADIENTS.items()}
_PAGE = """\
# Operators

Which PyTorch ops convert, by target. An op that cannot be converted is refused at export, with the reason.
`python -m tests.conformance --update` writes this page.

## Summary

PyTorch {version} lists {listed} float32 entries for the CPU in its OpInfo database. The figures cover the
{counted} that are deterministic and that export captures. Those for gradients cover the {differentiable}
of them that convert and that have a gradient in eager.

| Target | Pass | Of those, also at a second size | Refused at export | Wrong | Crash |
|---|---|---|---|---|---|
{summary}

## Method

- Each entry contributes up to {samples} of its samples, picked by a fixed seed. It passes if all of them do.
- Every tensor argument is an input, and every axis that is not empty is `Dim.AUTO`.
  One export serves every target.
- Each target is compared with eager PyTorch at the sample's size and at one other. There is no second size
  where the op has no tensor input, or where its other arguments fix the sizes.
- Shapes, dtypes, integers and NaNs must match exactly, and floats to {tolerance:g}, relative plus absolute.
  An ill-conditioned sample also passes if its error against float64 is at most {allowance} times eager's own.
- The GPU column is a static file for `target="gpu"`, at the sample's size, on
  [a device in software](gpu.md#tests). There floats must match to {gpu_tolerance:g}, and NaN and infinity are
  left out of the inputs and the comparison.
- The Spellings column runs one sample of each entry on XLA, in each of these ways that eager accepts: with
  its optional arguments left out; as a method, an operator and each alias; in place; and with `out=` an empty
  tensor, one of a wider dtype, and a view. With the plain ones, that makes {spellings:,} calls.
- The gradient columns export `torch.autograd.grad` of a weighted sum of the results, by every float input,
  for up to {gradient_samples} samples. The second size is the one for the forward pass, and a gradient
  that does not serve it counts as refused.

```sh
python -m tests.conformance                             # everything; fails on any change from known_gaps.json
python -m tests.conformance --resume                    # only the entries that did not pass last time
python -m tests.conformance 'fft.*' --samples 20        # more samples of some entries
python -m tests.conformance --dtype int64 --targets xla
python -m tests.conformance --targets spellings
python -m tests.conformance --targets xla-gradients tflite-gradients
```

## Ops that depend on memory

| Call | Is refused |
|---|---|
| `out=` | if it would resize a view, or if an earlier view of the resized tensor is used |
| `resize_`, `resize_as_` | if it grows a view, reshapes a non-contiguous tensor or has a `memory_format` |
| `apply_`, `map_`, `map2_` | unless its tensors are constants |
| `from_dlpack`, `set_` | always |
| `as_strided` | if it reads outside the tensor that its operand is a view of, or needs a view's gradient |
| `as_strided_`, `as_strided_copy`, `as_strided_scatter` | unless it is contiguous and starts its storage |
| `data_ptr()` | unless it is only compared with another. Two inputs count as different tensors |

## Ops that OpInfo does not show

These hold for a module, and not for an `ExportedProgram`.

- `svd`, `linalg.svd` and `linalg.eigh` convert if the result depends only on their values.
- `torch.vmap` follows PyTorch's batching rules. A few of those, as for a mapped kernel, fix a size.
- `flex_attention` takes a `score_mod`, a block mask and grouped heads, and computes all the scores. As in
  eager, the mask is the block mask's `mask_mod` alone.
- A model may hold a sparse tensor, or make one with `sparse_coo_tensor` or `to_sparse()`. Products with dense
  tensors, transposes, scaling, sums, `coalesce` and `to_dense` convert. It cannot be an input or a result.
- A size can be nearly any number that an op takes: a window, a stride, an offset, a count of bins or groups,
  or a float such as `1 / n`. These still need a [plain number](branches-and-loops.md): an axis, a count of
  results as in `chunk(n)`, a count of repeats as in `diff`, `matrix_power` and `rot90`, the stride and
  dilation of a transposed convolution, and floats that are seldom computed, such as the `p` of a distance.

## StableHLO

From other producers' modules, 91 of the spec's 105 ops [import](importing.md).
The tests compare each with XLA, 77 on the spec's own example. The older ops that JAX and torch_xla still
write import too, and so does the newer `fma`, with its product rounded. These are refused:

- Between devices: `all_gather`, `all_reduce`, `all_to_all`, `collective_broadcast`, `collective_permute`,
  `partition_id`, `reduce_scatter` and `replica_id`.
- With the host: `infeed`, `outfeed`, `recv` and `send`.
- Random: `rng` and `rng_bit_generator`.
- A `custom_call` whose meaning the importer does not know, such as one to LAPACK.

## Refused

| Entry | Target | Reason |
|---|---|---|
{refusals}

## Not counted

These are random, return uninitialised memory, need CUDA, or are not captured by `torch.export`.
Random ops do convert: `tests/lowering/aten/test_random.py` checks their distributions.

{uncounted}

## All entries

"dynamic" passed at two sizes, and "yes" at the sample's size, which was the only one.
An empty cell is not counted.

| Entry | XLA | TFLite | GPU | Spellings | XLA gradients | TFLite gradients |
|---|---|---|---|---|---|---|
{entries}
"""


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def _summary(target: str, results: Sequence[Result]) -> str:
    counts = Counter(result["outcome"] for result in results)
    passed = f"{counts['passes']} ({counts['passes'] / len(results):.1%})"
    resized = sum(result["resized"] for result in results)
    return _row(_TITLES[target], passed, resized, *(counts[outcome] for outcome in OUTCOMES[1:]))


def _refusals(name: str, results: Sequence[Result | None]) -> list[str]:
    targets: dict[str, list[str]] = {}
    for result in results:
        if result and result["outcome"] == "refused":
            reason = result["detail"].removeprefix("cannot lower ")
            targets.setdefault(reason, []).append(_TITLES[result["target"]])
    return [_row(f"`{name}`", ", ".join(titles), reason) for reason, titles in targets.items()]


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    return result["outcome"] if result["outcome"] != "passes" else "dynamic" if result["resized"] else "yes"


def page(names: Sequence[str], found: Mapping[str, Sequence[Result]]) -> str:
    rows = {name: [worst(found[name], target) for target in TARGETS] for name in sorted(found, key=str.lower)}
    return _PAGE.format(
        version=torch.__version__.partition("+")[0],
        listed=len(names),
        counted=len(found),
        differentiable=len(standings(found, "xla-gradients")),
        samples=SAMPLES,
        gradient_samples=gradient_samples(SAMPLES),
        spellings=sum(result["target"] == SPELLINGS for results in found.values() for result in results),
        tolerance=FLOAT32_TOLERANCE,
        gpu_tolerance=gpu.TOLERANCE,
        allowance=ROUNDING_ALLOWANCE,
        summary="\n".join(_summary(target, [*standings(found, target).values()]) for target in TARGETS),
        refusals="\n".join(line for name, results in rows.items() for line in _refusals(name, results)),
        uncounted=", ".join(f"`{name}`" for name in sorted(set(names) - found.keys())),
        entries="\n".join(_row(f"`{name}`", *map(_cell, results)) for name, results in rows.items()),
    )
