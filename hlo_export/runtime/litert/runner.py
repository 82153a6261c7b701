"""Running a file on LiteRT's interpreter, with errors in the user's terms."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hlo_export.errors import ExportError, FormatError, InputError
from hlo_export.runtime.litert.logs import quiet

_FAILED_NODE = re.compile(r"Node number (\d+) \(\w+\) failed")


def native_of(interpreter: Any) -> Any:
    """Return the binding that an `Interpreter` wraps."""
    return interpreter._interpreter


class Runner:
    """Not safe for several threads at once."""

    def __init__(
        self, build: Callable[[], Any], name: str, before_use: Callable[[], None] | None = None
    ) -> None:
        """`build` makes the interpreter for the file of that `name`.

        `before_use` readies and checks the files that it maps. With that, `build` waits for the first use.
        """
        self._build, self._name, self._before_use = build, name, before_use
        self._interpreter: Any = None if before_use else self._built()
        self._signatures: dict[str, Any] = {}
        self._is_prepared = False
        self._errors = ""  # LiteRT repeats all earlier messages in each new one

    def nodes(self) -> list[dict[str, Any]]:
        """The nodes of the first subgraph, and then one for each partition that XNNPACK took."""
        self._prepare()
        return self._interpreter._get_ops_details()

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._prepare()
        if signature not in self._signatures:
            self._signatures[signature] = self._interpreter.get_signature_runner(signature)
        try:
            return {name: np.asarray(x) for name, x in self._signatures[signature](**inputs).items()}
        except RuntimeError as error:
            message, self._errors = str(error).removeprefix(self._errors), str(error)
            raise _explained(message.strip()) from None

    def reserve(self, shapes: Sequence[Sequence[int]]) -> None:
        """Allocate for these first inputs of the first signature. The memory stays for smaller ones."""
        self._prepare()
        self._signatures.clear()  # LiteRT does not allocate while one of them exists
        for details, shape in zip(self._interpreter.get_input_details(), shapes, strict=False):
            self._interpreter.resize_tensor_input(details["index"], shape)
        with suppress(RuntimeError):  # it only saves time, and the call allocates anew
            self._interpreter.allocate_tensors()

    def _built(self) -> Any:
        try:
            with quiet():
                return self._build()
        except ValueError as error:
            raise FormatError(f"LiteRT cannot load {self._name}: {str(error).strip()}") from error

    def _prepare(self) -> None:
        """Packing the weights takes time and memory, so it waits until the file is run."""
        if self._before_use:
            self._before_use()
        if not self._is_prepared:
            self._interpreter = self._interpreter or self._built()
            try:
                with quiet():
                    self._interpreter.allocate_tensors()
            except RuntimeError as error:
                raise ExportError(f"LiteRT cannot prepare the file: {str(error).strip()}") from error
            self._is_prepared = True


def _explained(message: str) -> ExportError:
    if "gather index out of bounds" in message and (failed := _FAILED_NODE.findall(message)):
        return FailedCheck(int(failed[0]) if len(failed) == 1 else None)
    if "Division by 0" in message:
        return InputError("an integer was divided by zero")
    return ExportError(f"LiteRT failed: {message}")


class FailedCheck(InputError):
    """A GATHER refused its index, which is how the graph asserts. `node` is its place in the main graph."""

    def __init__(self, node: int | None) -> None:
        super().__init__("an index is out of range")
        self.node = node
