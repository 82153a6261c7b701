"""Turning a file's failed checks into the user's errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.artifacts.tflite.stored import StoredFile
from hlo_export.errors import InputError
from hlo_export.runtime.litert.runner import FailedCheck
from lowering.tflite.ir.graph import CHECK_PREFIX


def run(
    runner: Any, file: StoredFile, signature: str, feed: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    try:
        return runner.run(signature, feed)
    except FailedCheck as failed:
        raise InputError(_message(file, signature, failed.node) or str(failed)) from None


def _message(file: StoredFile, signature: str, node: int | None) -> str | None:
    """A check keeps its message as the name of its result."""
    if node is None:
        return None
    main = file.packed().Subgraphs(subgraph_indices(file)[signature])
    name = main.Tensors(main.Operators(node).Outputs(0)).Name().decode()
    return name.removeprefix(CHECK_PREFIX).rsplit(";", 1)[0] if name.startswith(CHECK_PREFIX) else None


def subgraph_indices(file: StoredFile) -> dict[str, int]:
    model = file.packed()
    signatures = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    return {each.SignatureKey().decode(): each.SubgraphIndex() for each in signatures}


def input_name(place: int) -> str:
    return f"input{place}"


class HostChecks:
    """A shader cannot fail a call, so a file for the GPU holds a second, small one that only checks."""

    def __init__(self, contents: bytes) -> None:
        self._file = StoredFile(contents, "the file's checks")
        self._runner, self._signatures = self._file.runner(), subgraph_indices(self._file)

    def run(self, signature: str, arrays: Sequence[np.ndarray]) -> None:
        if signature in self._signatures:
            run(self._runner, self._file, signature, {input_name(i): x for i, x in enumerate(arrays)})
