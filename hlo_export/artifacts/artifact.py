"""What a `Program` and a `TFLiteModel` have in common: how they are called."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hlo_export.artifacts.state import checked_state
from hlo_export.errors import ShapeError
from hlo_export.interface import nesting
from hlo_export.interface.signature import Signature
from lowering.ir import Results, dtypes


class Artifact(abc.ABC):
    verification: Any = None  # the report of the last `verify`

    @property
    @abc.abstractmethod
    def signature(self) -> Signature:
        """The `inputs`, `outputs` and `state`, with a `name`, `dtype` and `shape` each; and the `limits`."""

    @abc.abstractmethod
    def fresh(self) -> Self:
        """Return a twin with the initial state. Calls to one do not change the other."""

    @abc.abstractmethod
    def _execute(self, inputs: Sequence[Any]) -> Results[Any]:
        """Check the inputs, run, and keep the new state."""

    @abc.abstractmethod
    def current_state(self) -> Mapping[str, np.ndarray]:
        """Return the state as NumPy arrays. This needs no torch."""

    @abc.abstractmethod
    def _replace_state(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    @abc.abstractmethod
    def run_in_place(self, given: Mapping[str, Any], buckets: Mapping[str, int]) -> dict[str, Any]:
        """A step of `generate`, by name. An output that is named as an input may use up that input's memory.

        Such a result serves as the next step's input, or for `np.asarray`. XLA pads the Dims in `buckets`.
        """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run on tensors or arrays, and return tensors that are nested as in the PyTorch model.

        Raises:
            ShapeError: an input has a size, a rank or a dtype that was not declared.
            InputError: an input has values on which PyTorch fails too, such as an index out of range.
        """
        outputs = self._outputs(inputs := self.signature.flatten(args, kwargs))
        if not (any(map(dtypes.is_jax_array, outputs[:1])) and any(map(dtypes.is_jax_array, inputs))):
            outputs = list(map(dtypes.to_torch, outputs))
        for index, axes in self.signature.calling.squeezed.items():
            sizes = enumerate(outputs[index].shape)
            outputs[index] = outputs[index].reshape([n for axis, n in sizes if n != 1 or axis not in axes])
        return nesting.unflatten(self.signature.calling.result, outputs)

    def run(self, *arrays: Any) -> list[np.ndarray]:
        """Run without torch: take an array for each of `signature.inputs`, and return one for each output."""
        return list(map(np.asarray, self._outputs(arrays)))

    def _outputs(self, arrays: Sequence[Any]) -> list[Any]:
        signature = self.signature
        if len(arrays) != len(signature.inputs):
            raise ShapeError(f"got {len(arrays)} arrays, but takes ({', '.join(map(str, signature.inputs))})")
        inputs = [signature.as_input(place, value) for place, value in enumerate(arrays)]
        for place in (
            place for place in signature.calling.mutated_inputs if dtypes.is_jax_array(inputs[place])
        ):
            raise ShapeError(
                f"{signature.inputs[place].name}: the model changes it, and JAX's arrays cannot change"
            )
        results = self._execute(inputs)
        for place, update in results.mutated.items():
            if dtypes.is_torch_tensor(target := inputs[place]):
                target.detach().copy_(dtypes.to_torch(update))
            else:
                target[...] = update
        return results.outputs

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the tensors that the model keeps from call to call, by name."""
        return {name: dtypes.to_torch(array.copy()) for name, array in self.current_state().items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave, as tensors or arrays.

        Raises:
            ShapeError: a name, a shape or a dtype is wrong. Nothing is changed then.
        """
        self._replace_state(checked_state(state, self.current_state()))
