"""Changing how a program takes and returns its tensors: their names, their layout and their width."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from hlo_export.conversion.options import Names
from hlo_export.errors import ExportError
from hlo_export.interface.task import Task
from lowering.ir import Builder, Module, Parameters, Results, Tensor, dtypes
from lowering.passes.rewriter import Rewriter


def renamed(module: Module, input_names: Names, output_names: Names) -> Module:
    inputs = _new_names("input_names", list(module.inputs), input_names)
    outputs = _new_names("output_names", list(module.calling.output_names), output_names)
    calling = dataclasses.replace(module.calling, output_names=outputs)
    return dataclasses.replace(module, inputs=inputs, calling=calling)


def without_input_writes(module: Module) -> Module:
    """Return the module without the results that hold the new values of its inputs."""
    calling = dataclasses.replace(module.calling, mutated_inputs=[])
    return module.returning(module.results._replace(mutated={}).flat(), calling)


def _new_names(option: str, old: list[str], given: Names) -> list[str]:
    if given is None:
        return old
    if isinstance(given, Mapping):
        new = [given.get(name, name) for name in old]
    elif isinstance(given, str):
        new = [given]
    else:
        new = list(given)
    are_names = all(isinstance(name, str) and name for name in new)
    if not are_names or len(new) != len(old) or len(set(new)) != len(new):
        raise ExportError(f"{option} must give a different name to each of {old}, but gives {new}")
    return new


def adapted(module: Module, *, channels_last: bool | Collection[str], narrow: bool) -> Module:
    """Return the module behind transposes and conversions of its inputs and outputs.

    `channels_last` names the ports to transpose, or is True for all that have four axes. With `narrow`,
    every port of 64 bits gets 32.
    """
    if channels_last and (task := Task.of(module)) and task.takes_pictures:
        channels_last = False  # they are already
    if not (channels_last or narrow):
        return module
    b = Builder(module.sizes)
    ports = module.ports

    squeezed = {ports.outputs[index] for index in module.calling.squeezed}

    def is_transposed(name: str, x: Tensor) -> bool:
        if isinstance(channels_last, bool):
            return channels_last and x.rank == 4 and name not in squeezed
        if name in channels_last and name in squeezed:
            raise ExportError(f"channels_last needs the axes (N, C, ...), but the model squeezes {name!r}")
        if name in channels_last and x.rank < 3:
            raise ExportError(f"channels_last needs the axes (N, C, ...), but {name!r} is {x}")
        return name in channels_last

    def port_dtype(x: Tensor) -> np.dtype:
        return dtypes.NARROW.get(x.element, x.element) if narrow else x.element

    def from_input(x: Tensor, transposes: bool) -> Tensor:
        if not transposes:
            return b.convert(b.parameter(port_dtype(x), x.shape), x.element)
        batch, channels, *others = x.shape
        port = b.parameter(port_dtype(x), (batch, *others, channels))
        return b.convert(b.move_axis(port, x.rank - 1, 1), x.element)

    def to_output(x: Tensor, transposes: bool) -> Tensor:
        if transposes:
            x = b.move_axis(x, 1, x.rank - 1)
        return b.convert(x, port_dtype(x))

    # Whether each port is transposed. The state never is, and an input that is written keeps its layout.
    inputs = list(map(is_transposed, ports.inputs, module.parameters.inputs))
    outputs = list(map(is_transposed, ports.outputs, module.results.outputs))
    of_state = dict.fromkeys(ports.state, False)
    mutated = {place: inputs[place] for place in ports.mutated}

    arguments = list(map(from_input, module.main.parameters, Parameters(inputs, of_state, []).flat()))
    results = Rewriter(b).inline(module.main, arguments)
    main = b.finish(list(map(to_output, results, Results(outputs, of_state, mutated, []).flat())))
    state = dict(module.state)
    if narrow:
        state = {name: _narrowed(name, array) for name, array in state.items()}
    transposed = [place for place, transposes in enumerate(inputs + outputs) if transposes]
    calling = dataclasses.replace(module.calling, channels_last=transposed)
    return dataclasses.replace(module, main=main, state=state, calling=calling)


def _narrowed(name: str, array: np.ndarray) -> np.ndarray:
    if (narrow := dtypes.narrowed(array)) is None:
        raise ExportError(f"the state {name!r} does not fit into 32 bits; leave out narrow_64bit")
    return narrow
