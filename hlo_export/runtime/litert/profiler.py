"""LiteRT's profiler, which only its C API offers.

`measure` runs this file as a script, with nothing but the standard library. So the peak memory is LiteRT's
own, and a crash in LiteRT is an error here.
"""

import contextlib
import ctypes
import json
import mmap
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_CPU = 1
_BUILTIN_OP, _XNNPACK_KERNEL = 2, 8  # values of LiteRtProfilerEventType
_MOST_EVENTS = 512 * 1024  # LiteRT drops the rest
_OVERREAD = 128  # XNNPACK may read this far past the end of a tensor
_KEEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)  # a destructor for memory that is Python's


class Event(NamedTuple):
    name: str
    is_delegated: bool
    subgraph: int
    place: int  # of a builtin op in its subgraph, or of a kernel in its partition
    microseconds: float


class Measurement(NamedTuple):
    milliseconds: float  # of a call without the profiler
    peak_bytes: int | None  # None where the system does not tell
    events: list[Event]


def measure(
    library: Path,
    file: Path,
    signature: int,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    threads: int,
    runs: int,
) -> Measurement:
    """Time calls of a signature on these arrays. `outputs` are those of such a call, for their sizes.

    Raises `RuntimeError` with LiteRT's last words.
    """
    with tempfile.TemporaryDirectory() as folder:
        tensors: dict[str, Any] = {"Input": {}, "Output": {}}
        for number, (name, array) in enumerate(inputs.items()):
            array.tofile(data := Path(folder, str(number)))
            tensors["Input"][name] = array.shape, array.nbytes, str(data)
        tensors["Output"] = {name: (array.shape, array.nbytes, None) for name, array in outputs.items()}
        request = json.dumps([str(library), str(file), signature, tensors, threads, runs])
        command = [sys.executable, "-I", "-S", __file__]
        done = subprocess.run(command, input=request, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith(("INFO:", "WARNING:"))]
        raise RuntimeError(lines[-1] if lines else f"it ended with status {done.returncode}")
    milliseconds, peak, events = json.loads(done.stdout.splitlines()[-1])
    return Measurement(milliseconds, peak, [Event(*each) for each in events])


class _Event(ctypes.Structure):
    """ProfiledEventData, in litert/c/litert_profiler_event.h."""

    _fields_ = (
        ("tag", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("start", ctypes.c_uint64),
        ("microseconds", ctypes.c_uint64),
        ("memory", ctypes.c_size_t * 6),
        ("place", ctypes.c_int64),
        ("subgraph", ctypes.c_int64),
        ("source", ctypes.c_int),
    )


class _TensorType(ctypes.Structure):
    """LiteRtRankedTensorType, in litert/c/litert_model_types.h."""

    _fields_ = (
        ("element", ctypes.c_int),
        ("rank", ctypes.c_uint, 7),
        ("has_strides", ctypes.c_uint, 1),
        ("shape", ctypes.c_int32 * 8),
        ("strides", ctypes.c_uint32 * 8),
    )


class _Session:
    """One compiled signature with its buffers. The process ends soon, so nothing is freed."""

    def __init__(self, library: str, file: str, signature: int) -> None:
        self._library, self._index = ctypes.CDLL(library), ctypes.c_size_t(signature)
        self._environment = self._new("CreateEnvironment", 0, None)
        self._model = self._new("CreateModelFromFile", self._environment, file.encode())
        self._signature = self._new("GetModelSignature", self._model, self._index)
        self._memory: list[Any] = []  # what LiteRT points to

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"LiteRt{name}")(*arguments):
            sys.exit(f"LiteRt{name} failed with status {status}")

    def _new(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        self._call(name, *arguments, ctypes.byref(made := ctypes.c_void_p()))
        return made

    def compile(self, tensors: Mapping[str, Any], threads: int, profiles: bool) -> None:
        options = self._new("CreateOptions")
        self._call("SetOptionsHardwareAccelerators", options, _CPU)
        settings = {
            b"xnnpack": f"num_threads = {threads}\n",
            b"runtime_options_string": f"enable_profiling = {str(profiles).lower()}\n",
        }
        for key, toml in settings.items():
            self._memory.append(text := ctypes.create_string_buffer(toml.encode()))
            self._call("AddOpaqueOptions", options, self._new("CreateOpaqueOptions", key, text, _KEEP))
        self._compiled = self._new("CreateCompiledModel", self._environment, self._model, options)
        self._inputs, self._outputs = (self._buffers(side, tensors[side]) for side in ("Input", "Output"))

    def _buffers(self, side: str, tensors: Mapping[str, Any]) -> Any:
        buffers = (ctypes.c_void_p * len(tensors))()
        for place in map(ctypes.c_size_t, range(len(tensors))):
            name = ctypes.string_at(self._new(f"GetSignature{side}Name", self._signature, place))
            shape, nbytes, data = tensors[name.decode()]
            tensor = self._new(f"GetSignature{side}TensorByIndex", self._signature, place)
            self._call("GetRankedTensorType", tensor, ctypes.byref(kind := _TensorType()))
            is_resized = side == "Input" and kind.shape[: kind.rank] != shape
            kind.shape[: len(shape)] = shape
            if is_resized and 0 in shape:
                sys.exit("its profiler cannot resize an empty input, which is also how a dynamic int travels")
            if is_resized:
                where = self._compiled, self._index, place
                self._call("CompiledModelResizeInputTensorNonStrict", *where, kind.shape, _size(shape))
            self._memory.append(memory := mmap.mmap(-1, nbytes + _OVERREAD))  # which is aligned
            if data:
                with open(data, "rb") as file:
                    file.readinto(memory)
            array = (ctypes.c_char * len(memory)).from_buffer(memory)
            buffers[place.value] = self._new(
                "CreateTensorBufferFromHostMemory", ctypes.byref(kind), array, _size(array), None
            )
        return buffers

    def milliseconds(self) -> float:
        """Make one call."""
        start = time.perf_counter()
        buffers = _size(self._inputs), self._inputs, _size(self._outputs), self._outputs
        self._call("RunCompiledModel", self._compiled, self._index, *buffers)
        return 1000 * (time.perf_counter() - start)

    def events(self) -> list[Event]:
        """Make one call, under the profiler."""
        profiler = self._new("CompiledModelGetProfiler", self._compiled)
        self._call("StartProfiler", profiler)
        self.milliseconds()
        self._call("StopProfiler", profiler)
        self._call("GetNumProfilerEvents", profiler, ctypes.byref(count := ctypes.c_int()))
        if count.value >= _MOST_EVENTS:
            sys.exit("a call runs more ops than it can record; use smaller sizes")
        self._call("GetProfilerEvents", profiler, count, found := (_Event * count.value)())
        return [
            Event(
                each.tag.decode(), each.type == _XNNPACK_KERNEL, each.subgraph, each.place, each.microseconds
            )
            for each in found
            if each.type in (_BUILTIN_OP, _XNNPACK_KERNEL)
        ]

    def destroy_compiled(self) -> None:
        self._library.LiteRtDestroyCompiledModel(self._compiled)


def _size(items: Any) -> ctypes.c_size_t:
    return ctypes.c_size_t(len(items))


def _peak_bytes() -> int | None:
    """The profiler's own figure would count its buffer of events, and on Linux the parent process."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _fastest(calls: Sequence[Sequence[Event]]) -> list[Event]:
    """The events of the last call with their least times, which other processes disturb least."""
    alike = [call for call in calls if len(call) == len(calls[-1])]  # state may change the ops
    return [
        same[-1]._replace(microseconds=min(each.microseconds for each in same))
        for same in zip(*alike, strict=True)
    ]


def _main(library: str, file: str, signature: int, tensors: Any, threads: int, runs: int) -> Measurement:
    before = _peak_bytes()
    session = _Session(library, file, signature)
    session.compile(tensors, threads, profiles=False)
    times = [session.milliseconds() for _ in range(runs + 1)][1:]  # the first call also allocates
    after = _peak_bytes()
    session.destroy_compiled()
    session.compile(tensors, threads, profiles=True)
    calls = [session.events() for _ in range(runs + 1)][1:]
    peak = None if after is None or before is None else after - before
    return Measurement(min(times), peak, _fastest(calls))


if __name__ == "__main__":
    print(json.dumps(_main(*json.load(sys.stdin))))
