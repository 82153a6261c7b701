"""What a file says about itself in its metadata: signatures, Dims and bounds, and initial state."""

import dataclasses
import json
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from hlo_export.artifacts.tflite import mediapipe
from hlo_export.artifacts.tflite.buckets import Buckets
from hlo_export.errors import FormatError
from hlo_export.interface.signature import Signature, TensorSpec
from lowering.ir import FLOAT32, Parameters, Results
from lowering.ir.names import claim
from lowering.tflite import packages
from lowering.tflite.file.container import STANDARD_METADATA
from lowering.tflite.ir.grids import Grid

METADATA_KEY = "hlo_export"
_VERSION = 1
_CHECKS_KEY = f"{METADATA_KEY}.checks"
_VERSION_WITH_PADDING = 2  # a reader of version 1 would take padding for results, and mistake a GPU's ports
_VERSION_WITH_ONE_STATE = 3  # an earlier reader would keep a state for each signature

PaddedAxes: TypeAlias = Mapping[int, Sequence[int]]  # by the place of an output


@dataclass(frozen=True)
class PortGrids:
    """For each flat input and output, the grid of its levels if they stand for floats."""

    inputs: Sequence[Grid | None]
    outputs: Sequence[Grid | None]

    def to_json(self) -> dict[str, Any]:
        return {
            side: [grid and [grid.dtype.name, grid.scale, grid.zero] for grid in getattr(self, side)]
            for side in ("inputs", "outputs")
        }

    @classmethod
    def from_json(cls, data: Any) -> "PortGrids":
        sides = (data["inputs"], data["outputs"])
        return cls(*([each and Grid(np.dtype(each[0]), *each[1:]) for each in side] for side in sides))

    def outward(self, signature: Signature) -> Signature:
        """The signature with floats in place of these levels."""

        def floats(specs: Sequence[TensorSpec], grids: Sequence[Grid | None]) -> list[TensorSpec]:
            pairs = zip(specs, grids, strict=False)
            return [dataclasses.replace(spec, element=FLOAT32) if grid else spec for spec, grid in pairs]

        inputs, state = (
            floats(signature.inputs, self.inputs),
            floats(signature.state, self.inputs[len(signature.inputs) :]),
        )
        return dataclasses.replace(
            signature, inputs=inputs, state=state, outputs=floats(signature.outputs, self.outputs)
        )


@dataclass(frozen=True)
class Description:
    signatures: Mapping[str, Signature]
    initial_state: Mapping[str, Mapping[str, np.ndarray]]  # by signature, and then by name
    narrowed: bool
    quantization: str | None
    late_shape: str | None  # the op from which LiteRT sizes tensors only while it runs
    has_variables: bool = False  # state that the interpreter keeps, and the signatures leave out
    padded_axes: Mapping[str, PaddedAxes] = field(default_factory=dict)  # of each signature that has any
    target: str = "cpu"
    buckets: Mapping[str, Buckets] = field(default_factory=dict)  # of each signature that is stored as such
    checks: bytes = b""  # a small file for the CPU, with the checks that the GPU cannot make
    grids: Mapping[str, PortGrids] = field(default_factory=dict)
    shares_state: bool = False  # whether state of one name is one tensor, whichever signature takes it
    # The signatures that read and write the variables. With those, the others still list their state.
    accessors: Sequence[str] = ()

    def ports_of(self, name: str) -> Signature:
        """Return a signature with only the state that goes in and out."""
        signature = self.signatures[name]
        return dataclasses.replace(signature, state=[]) if self.accessors else signature

    def initial_states(self) -> dict[str, dict[str, np.ndarray]]:
        """Return a dictionary for each signature. Those that share their state have the same one."""
        if not self.shares_state:
            return {name: dict(state) for name, state in self.initial_state.items()}
        whole = {name: array for state in self.initial_state.values() for name, array in state.items()}
        return dict.fromkeys(self.signatures, whole)

    def state_grids(self, signatures: Iterable[str]) -> dict[str, Grid | None]:
        found: dict[str, Grid | None] = {}
        for name in self.grids.keys() & signatures:
            found |= self.signatures[name].ports.parameters(self.grids[name].inputs).state
        return found

    def to_metadata(self) -> dict[str, np.ndarray]:
        fields = {key: getattr(self, key) for key in ("narrowed", "quantization", "late_shape")}
        if self.has_variables:
            fields["has_variables"] = True
        if self.accessors:
            fields["accessors"] = list(self.accessors)
        if self.target != "cpu":
            fields["target"] = self.target
        signatures = [{"name": name, **signature.to_json()} for name, signature in self.signatures.items()]
        for entry in signatures:
            if entry["name"] in self.padded_axes:
                entry["padded_axes"] = [[*pair] for pair in self.padded_axes[entry["name"]].items()]
            if self.target != "cpu":  # so that an app need not solve the shapes for the Dims
                sources = self.signatures[entry["name"]].solver.sources.items()
                entry["sources"] = [[dim, *dataclasses.astuple(source)] for dim, source in sources]
            if entry["name"] in self.grids:
                entry["scales"] = self.grids[entry["name"]].to_json()
            if entry["name"] in self.buckets:
                entry.update(self.buckets[entry["name"]].to_json())
        text = json.dumps({"version": self._version, "signatures": signatures, **fields})
        states = {
            _state_key(number, index): array
            for number, name in enumerate(self.signatures)
            for index, array in enumerate(self.initial_state[name].values())
        }
        checks = {_CHECKS_KEY: np.frombuffer(self.checks, np.uint8)} if self.checks else {}
        metadata = {METADATA_KEY: np.frombuffer(text.encode(), np.uint8), **states, **checks}
        task = next(iter(self.signatures.values())).task
        if task and task.for_mediapipe:
            metadata[STANDARD_METADATA] = np.frombuffer(mediapipe.metadata(task), np.uint8)
        return metadata

    def files(self) -> dict[str, bytes]:
        """Return the labels and tokenizers, for the archive that follows the model."""
        return {
            self.file_name(key, name): contents
            for key, signature in self.signatures.items()
            if signature.task
            for name, contents in signature.task.all_files().items()
        }

    def file_name(self, signature: str, name: str) -> str:
        """Return the name in the archive. Those of all signatures but the first start with its number."""
        number = list(self.signatures).index(signature)
        return f"{number}.{name}" if number else name

    @property
    def _version(self) -> int:
        """The earliest whose readers get the file right."""
        if self.shares_state:
            return _VERSION_WITH_ONE_STATE
        return _VERSION_WITH_PADDING if self.padded_axes or self.grids or self.target != "cpu" else _VERSION

    @classmethod
    def read(cls, contents: bytes | mmap.mmap, name: str) -> "Description":
        """`contents` has passed its checksum."""
        try:
            metadata = read_metadata(contents)
            data = json.loads(metadata[METADATA_KEY])
            if data["version"] not in (_VERSION, _VERSION_WITH_PADDING, _VERSION_WITH_ONE_STATE):
                raise FormatError(
                    f"{name} has format version {data['version']!r}; upgrade hlo-export to read it"
                )
            signatures = {str(entry["name"]): Signature.from_json(entry) for entry in data["signatures"]}
            state: dict[str, dict[str, np.ndarray]] = {key: {} for key in signatures}
            for number, (key, signature) in enumerate(signatures.items()):
                for index, spec in enumerate(signature.state):
                    flat = np.frombuffer(metadata[_state_key(number, index)], spec.element)
                    state[key][spec.name] = flat.reshape(spec.shape)

            def each(key: str) -> Iterator[tuple[str, Any]]:
                return ((entry["name"], entry) for entry in data["signatures"] if key in entry)

            return cls(
                signatures,
                state,
                bool(data["narrowed"]),
                data["quantization"],
                data["late_shape"],
                bool(data.get("has_variables")),
                {key: dict(entry["padded_axes"]) for key, entry in each("padded_axes")},
                data.get("target", "cpu"),
                {key: Buckets.from_json(entry) for key, entry in each("buckets")},
                metadata.get(_CHECKS_KEY, b""),
                {key: PortGrids.from_json(entry["scales"]) for key, entry in each("scales")},
                data["version"] >= _VERSION_WITH_ONE_STATE,
                tuple(data.get("accessors", ())),
            )
        except FormatError:
            raise
        except Exception as error:  # flatbuffers' readers fail in many ways
            raise FormatError(f"the metadata of {name} is malformed: {error!r}") from error


def _state_key(signature: int, index: int) -> str:
    return f"{METADATA_KEY}.state.{signature}.{index}"


def read_metadata(contents: bytes | mmap.mmap) -> dict[str, bytes]:
    model = packages.schema().Model.GetRootAs(contents)

    def data(buffer: Any) -> bytes:
        if buffer.Offset():
            return contents[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b""

    entries = map(model.Metadata, range(model.MetadataLength()))
    return {entry.Name().decode(): data(model.Buffers(entry.Buffer())) for entry in entries}


def tensor_names(
    signature: Signature, padded_axes: PaddedAxes, takes_sizes: bool = False
) -> tuple[list[str], list[str]]:
    """The names of all the inputs and all the outputs in the file, state and counts included."""
    ports = signature.ports
    state = {name: f"{name}_updated" for name in ports.state}
    mutated = {place: f"{ports.inputs[place]}_updated" for place in ports.mutated}
    inputs = Parameters(
        list(ports.inputs), {name: name for name in ports.state}, ["sizes"] * takes_sizes
    ).flat()
    counts = [f"{ports.outputs[place]}_count" for place in padded_axes]
    outputs = Results(list(ports.outputs), state, mutated, counts).flat()
    return _distinct(inputs, {"", "self"}), _distinct(outputs, {""})


def accessor_names(state: Iterable[str]) -> list[str]:
    """The names of what the signatures that read and write the variables return and take."""
    return _distinct(list(state), {"", "self"})


def _distinct(names: Sequence[str], taken: set[str]) -> list[str]:
    """LiteRT keeps names as C strings in UTF-8, and its Python runner takes inputs as keywords."""
    texts = (name.encode(errors="replace").decode().replace("\0", "?") for name in names)
    return [claim(text, taken, lambda count: text + "_" * count) for text in texts]  # noqa: B023
