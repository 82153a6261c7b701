"""The calls on which a file is calibrated, and on which its error is measured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hlo_export.artifacts.tflite import device
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.quality import Outputs
from hlo_export.errors import ExportError
from hlo_export.interface.signature import Signature
from lowering.ir import dtypes

if TYPE_CHECKING:
    from hlo_export.artifacts.program import Program

Calls: TypeAlias = dict[str, list[list[np.ndarray]]]  # the flat inputs of some calls, by signature
Feed: TypeAlias = dict[str, np.ndarray]

MOST_MEASURED = 8  # calls
_MOST_BYTES = 1 << 27


def from_samples(signatures: Mapping[str, Signature], samples: Iterable[Any]) -> Calls:
    """Return the user's samples as flat arrays. A plain list of them belongs to the only signature."""
    given = samples if isinstance(samples, Mapping) else {next(iter(signatures)): samples}
    given = {**{name: [()] for name, each in signatures.items() if not each.inputs}, **given}
    if given.keys() != signatures.keys():
        raise ExportError(f"samples must be a list of calls for each of the signatures {list(signatures)}")
    calls = {name: [_flat(signatures[name], sample) for sample in given[name]] for name in signatures}
    if not all(calls.values()):
        raise ExportError("samples is empty")
    return calls


def _flat(signature: Signature, sample: Any) -> list[np.ndarray]:
    if isinstance(sample, Mapping):
        tensors = signature.flatten((), sample)
    else:
        tensors = signature.flatten(sample if isinstance(sample, tuple | list) else (sample,), {})
    return list(map(dtypes.to_numpy, tensors))


def from_examples(programs: Mapping[str, "Program"], signatures: Mapping[str, Signature]) -> Calls:
    """Return the examples that the programs were exported with.

    One that only holds a place, as zeros do, is left out. So is one that a refined program does not take.
    """
    calls: Calls = {}
    if any(signature.generation for signature in signatures.values()):
        return calls
    for name, program in programs.items():
        if program.origin is None or program.origin.example is None:
            continue
        if not has_real_example(program.signature):
            continue
        try:
            tensors = program.signature.flatten(*program.origin.example)
            program.signature.check(tensors)
        except ExportError:
            continue
        arrays = list(map(dtypes.to_numpy, tensors))
        if not holds_values(arrays):
            continue
        transposed = signatures[name].calling.channels_last
        calls[name] = [[np.moveaxis(x, 1, -1) if i in transposed else x for i, x in enumerate(arrays)]]
    return calls


def has_real_example(signature: Signature) -> bool:
    """We make up the examples of some. On such a picture no class wins, so any rounding changes much."""
    return not (signature.generation or (signature.task and signature.task.takes_pictures))


def holds_values(arrays: Sequence[np.ndarray]) -> bool:
    return any(x.size and (x != x.flat[0]).any() for x in arrays)


def _run(model: TFLiteModel, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run the model on copies, since it may write to its inputs."""
    return model.run(*(x.copy() for x in arrays))


def feeds(model: TFLiteModel, calls: Calls) -> dict[str, list[Feed]]:
    """Return the calls as the bare runtime takes them, each with the state that those before it leave.

    They are listed by the stored signature that serves them.
    """
    found: dict[str, list[Feed]] = {}
    for name, arrays in _in_turn(model, calls):
        key, feed = device.bare_call(model.description, name, model[name].feed(arrays))
        found.setdefault(key, []).append(feed)
        if model[name].signature.state:
            _run(model[name], arrays)
    model.reset_state()
    return found


def _in_turn(model: TFLiteModel, calls: Calls) -> list[tuple[str, list[np.ndarray]]]:
    """Return all the calls. Where signatures share state, each also runs on what all of another's leave."""
    ordered = [(name, arrays) for name in calls for arrays in calls[name]]
    if not model.description.shares_state or len(calls) == 1:
        return ordered
    mixed = []
    for name in calls:
        for other in (other for other in calls if other != name):
            mixed += [(name, arrays) for arrays in calls[name]] + [(other, calls[other][0])]
    return ordered + mixed


def state_ranges(model: TFLiteModel, calls: Calls) -> dict[str, dict[str, list[np.ndarray]]]:
    """Return the extremes of each float tensor of the state, by signature. Those that share it agree."""
    shared: dict[str, list[np.ndarray]] = {}
    seen = {name: shared if model.description.shares_state else {} for name in model.signatures}

    def note(name: str) -> None:
        for key, x in model[name].current_state().items():
            if dtypes.is_float(x.dtype):
                seen[name].setdefault(key, []).append(np.array([x.min(initial=0), x.max(initial=0)]))

    for name, arrays in _in_turn(model, calls):
        if model[name].signature.state:
            note(name)
            _run(model[name], arrays)
            note(name)
    model.reset_state()
    return seen


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Return at most that many items, evenly spaced from the first to the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def while_they_fit(results: Iterable[Outputs]) -> list[Outputs]:
    """Return the results of the first calls, and leave out the others once these take much memory."""
    kept = []
    size = 0
    for outputs in results:
        kept.append(outputs)
        size += sum(x.nbytes for x in outputs.values())
        if size > _MOST_BYTES:
            break
    return kept


def outputs_of(model: TFLiteModel, calls: Iterable[Sequence[np.ndarray]]) -> Iterator[Outputs]:
    """Yield what one signature returns for each call, by name."""
    names = model.signature.ports.outputs
    return (dict(zip(names, _run(model, arrays), strict=True)) for arrays in calls)
