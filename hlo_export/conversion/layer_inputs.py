"""Recording the inputs of a file's layers while it runs."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hlo_export.artifacts.tflite import checks
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.samples import Feed
from hlo_export.interface.formats import SaveError
from lowering.ir import FLOAT32
from lowering.ir.names import distinct
from lowering.tflite.ir.graph import Node
from lowering.tflite.legalize.windows import SAME
from lowering.tflite.quant.plan import QuantizationPlan
from lowering.tflite.quant.realize import Realizer, Storage
from lowering.tflite.quant.taps import tapped

_STORED = np.dtype(ml_dtypes.bfloat16)
_WRITTEN_AT_ONCE = 64  # rows
_READ_AT_ONCE = 1024


class Rows:
    """The vectors that some layers multiplied with their weights.

    They wait on disk, since those of all layers take more memory than the model's weights.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._waiting: list[np.ndarray] = []
        self._waiting_count = 0
        self._written: list[tuple[int, int, int]] = []  # the offset and the shape of each part

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self._waiting_count += len(rows)
        if self._waiting_count >= _WRITTEN_AT_ONCE:
            self._write()

    def _write(self) -> None:
        rows = np.concatenate(self._waiting)
        rows = rows[np.isfinite(rows).all(1) & rows.any(1)]
        self._waiting, self._waiting_count = [], 0
        try:
            self._written.append((self._file.seek(0, os.SEEK_END), len(rows), rows.shape[1]))
            self._file.write(rows.astype(_STORED).tobytes())
            self._file.flush()
        except OSError as error:
            raise SaveError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from error

    def batches(self) -> Iterator[np.ndarray]:
        """Yield all the rows that are finite and not zero."""
        if self._waiting:
            self._write()
        parts = []
        for offset, count, width in self._written:
            self._file.seek(offset)
            data = self._file.read(count * width * _STORED.itemsize)
            parts.append(np.frombuffer(data, _STORED).reshape(count, width))
            if sum(map(len, parts)) >= _READ_AT_ONCE:
                yield np.concatenate(parts).astype(FLOAT32)
                parts = []
        if sum(map(len, parts)):
            yield np.concatenate(parts).astype(FLOAT32)


class Recorder(TFLiteModel):
    """A draft that runs with its weights stored as `storage` says, and keeps the inputs of some layers."""

    def __init__(self, draft: Draft, layers: Collection[Node], storage: Storage, file: IO[bytes]) -> None:
        self.rows: dict[Node, Rows] = {}
        self._taps: dict[str, dict[str, Node]] = {}  # by signature and output, a layer that reads it
        self._random = np.random.default_rng(0)
        entries = {}
        for key, entry in draft.entries.items():
            main, taps = tapped(entry.main, layers)
            names = distinct([f"tap_{number}" for number in range(len(taps))], entry.output_names)
            main = Realizer(QuantizationPlan(), storage).subgraph(main)
            entries[key] = replace(entry, main=main, output_names=[*entry.output_names, *names])
            self._taps[key] = {name: tap.layers[0] for name, tap in zip(names, taps, strict=True)}
            for tap in taps:
                self.rows.update(dict.fromkeys(tap.layers, Rows(file)))
        super().__init__(replace(draft, entries=entries).written())
        self._recording_runner = self.file.runner()

    def record(self, key: str, feed: Feed, most: int) -> dict[str, np.ndarray]:
        """Run a signature, and keep at most that many rows for each layer."""
        found = checks.run(self._recording_runner, self.file, key, feed)
        for name, layer in self._taps[key].items():
            self.rows[layer].add(self._some_rows(layer, found.pop(name), most))
        return found

    def run_in_place(self, given: Mapping[str, Any], buckets: Mapping[str, int]) -> dict[str, Any]:
        """Record a step of generation."""
        assert self.picked is not None
        ports = self.signature.ports
        found = self.record(self.picked, self.feed([given[name] for name in ports.inputs]), most=256)
        return {port: found[name] for port, name in zip(ports.outputs, self.output_names, strict=True)}

    def _some_rows(self, layer: Node, x: np.ndarray, most: int) -> np.ndarray:
        if layer.code == "FULLY_CONNECTED":
            rows = x.reshape(-1, x.shape[-1])
            if len(rows) <= most:
                return rows
            rows = rows[rows.any(1)]
            return rows[self._some_places(rows.shape[:1], most)]
        patches = _patches(layer, x)
        picked = patches[self._some_places(patches.shape[:3], most)]
        return picked.reshape(len(picked), np.prod(patches.shape[3:]))

    def _some_places(self, shape: Sequence[int], most: int) -> tuple[np.ndarray, ...]:
        return np.unravel_index(self._random.permutation(int(np.prod(shape)))[:most], shape)


def _patches(convolution: Node, images: np.ndarray) -> np.ndarray:
    """Return a view with the axes (image, row, column) and then those of one filter, as for a stride of 1."""
    options, (_, height, width, _) = convolution.options, convolution.inputs[1].shape
    down, across = options["dilationHFactor"], options["dilationWFactor"]
    window = (height - 1) * down + 1, (width - 1) * across + 1
    if options["padding"] == SAME:
        images = np.pad(images, [(0, 0), *(((size - 1) // 2, size // 2) for size in window), (0, 0)])
    return np.moveaxis(sliding_window_view(images, window, (1, 2))[..., ::down, ::across], 3, -1)
