"""An XLA device: its client, the passes that suit it, and how arrays reach it and return."""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend

from hlo_export.errors import ExportError
from hlo_export.runtime.xla import cache, jaxlib
from hlo_export.runtime.xla.targets import XLA_ACCELERATOR, XLA_CPU, XlaTarget
from lowering.ir import dtypes

_ALIGNMENT = 256  # bytes, which is enough for XLA on any device
_CPU_OPTIONS = (
    # Each run allocates its scratch memory anew, and the default order of the ops needs far more of it.
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
    ("xla_disable_hlo_passes", "cse_barrier_expander"),  # it would remove the barriers before fusion
)
_compiler: dict[str, int] = {}  # the process that has its threads


@dataclass(frozen=True, eq=False)
class Device:
    given: Any = None  # one of JAX's, on which the results stay. Without it, the CPU by a client of our own
    precision: str = "default"  # of the model's float32 products

    @property
    def target(self) -> Any:
        return _own_client(os.getpid()).devices()[0] if self.given is None else self.given

    @property
    def client(self) -> Any:
        return _own_client(os.getpid()) if self.given is None else self.given.client

    @property
    def is_cpu(self) -> bool:
        return self.given is None or self.given.platform == "cpu"

    @property
    def passes(self) -> XlaTarget:
        return XLA_CPU if self.is_cpu else XLA_ACCELERATOR

    def put(self, values: Sequence[Any]) -> list[Any]:
        """Return buffers for these arrays or tensors. One that is a buffer here already stays."""
        target = self.target
        return [
            jaxlib.put(x, target) if isinstance(x, np.ndarray | np.generic) else self._moved(x)
            for x in values
        ]

    def _moved(self, x: Any) -> Any:
        if not dtypes.is_torch_tensor(x):
            return x if x.device is self.target else jaxlib.put(np.asarray(x), self.target)
        if self.given is None or not x.numel() or x.is_cpu != self.is_cpu:
            return jaxlib.put(dtypes.to_numpy(x), self.target)
        x = x.detach().resolve_conj().resolve_neg().contiguous()
        # PyTorch lends a tensor only while its device is the current one.
        with jax.enable_x64(True), sys.modules["torch"].cuda.device_of(x):
            return jax.dlpack.from_dlpack(x.clone() if x.data_ptr() % _ALIGNMENT else x, self.target)

    def fetch(self, buffer: Any) -> Any:
        """PyTorch may change the inputs as soon as a call returns, so this waits for the run."""
        return jaxlib.in_place(buffer) if self.given is None else buffer.block_until_ready()

    def resized(self, x: Any, shape: Sequence[int]) -> Any:
        """Return `x` at this shape, cropped or padded with zeros."""
        if tuple(x.shape) == tuple(shape):
            return x
        if self.given is not None:
            with jax.enable_x64(True), jax.default_device(self.given):
                widths = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
                (x,) = self.put([x])
                return jax.lax.pad(x, np.zeros((), x.dtype), widths)
        result = np.zeros(shape, dtypes.element_of(x.dtype))
        common = tuple(slice(min(new, old)) for new, old in zip(shape, x.shape, strict=True))
        result[common] = dtypes.to_numpy(x)[common]
        return result

    def _options(self) -> Any:
        options = backend.get_compile_options(1, 1, np.array([[self.target.id]]))
        options.env_option_overrides = [*options.env_option_overrides, *(_CPU_OPTIONS if self.is_cpu else ())]
        return options

    def compile(self, code: bytes) -> Any:
        """Return the executable of `code`, from the cache on disk if it is there."""
        devices = [self.target]
        entry = self._cache_entry(code)
        if entry and (stored := cache.read(entry)):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return self.client.deserialize_executable(stored, devices, self._options())
        executable = self._compiled(code)
        if entry:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # not every backend can serialise
                cache.write(entry, executable.serialize())
        return executable

    def _cache_entry(self, code: bytes) -> Path | None:
        try:
            compiler = jaxlib.compiler_identity([self.target])
        except jax.errors.JaxRuntimeError:  # this backend cannot describe its hardware, so nothing is shared
            return None
        return cache.entry_for(code, f"{compiler} {self.target.id} {_CPU_OPTIONS}")

    def _compiled(self, code: bytes) -> Any:
        if _compiler.setdefault("process", os.getpid()) != os.getpid():
            raise ExportError(
                "XLA cannot compile in a forked child once its parent has, and this size is new\n"
                '  fix: use multiprocessing.get_context("spawn"), or run this size before the fork'
            )
        try:
            return self.client.compile_and_load(code, [self.target], self._options())
        except jax.errors.JaxRuntimeError as error:
            raise ExportError(f"XLA cannot compile the program: {str(error).splitlines()[0]}") from error

    def reloaded(self, executable: Any) -> Any:
        """Return a parent's executable for the client of its forked child."""
        return self.client.deserialize_executable(executable.serialize(), self.client.devices(), None)


@functools.cache
def _own_client(process: int) -> Any:
    """A client's threads do not survive a fork. The parent's is kept, or its destructor would hang."""
    return jaxlib.cpu_client()


@functools.cache
def of_jax(target: Any, precision: str) -> Device:
    return Device(target, precision)


CPU = Device()
