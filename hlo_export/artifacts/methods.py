"""The programs of several methods of one model."""

import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

from hlo_export.artifacts import bundle, pruning
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.state import State
from hlo_export.errors import ExportError
from hlo_export.interface.signature import SEED
from lowering.ir import Module
from lowering.ir.names import distinct


class Methods(dict[str, Program]):
    """A dict with a `Program` for each method of a model. What one writes, the others read."""

    verification: Any = None  # the report of the last `verify`

    def __missing__(self, name: str) -> Program:
        raise _NoSuchMethod(f"there is no method {name!r}; the methods are {', '.join(map(repr, self))}")

    @property
    def _first(self) -> Program:
        """Any of the programs stands for all, unless the user has put in another model's."""
        if len({id(program.shared_state) for program in self.values()}) != 1:
            raise ExportError(
                "these programs do not have one state; export them in one call of export_methods"
            )
        return next(iter(self.values()))

    @property
    def state(self) -> dict[str, Any]:
        """As `Program.state`, for all the methods."""
        return self._first.state

    def load_state(self, state: Mapping[str, Any]) -> None:
        """As `Program.load_state`."""
        self._first.load_state(state)

    def reset_state(self, seed: int = 0) -> None:
        """As `Program.reset_state`."""
        self._first.reset_state(seed)

    def fresh(self) -> "Methods":
        """Return twins with the initial state. Calls to these do not change those."""
        return Methods(with_fresh_state(self))

    def with_outputs(self, *names: str) -> "Methods":
        """As `Program.with_outputs`, for each method that has any of these. The others stay whole."""
        pruning.require_outputs([program.signature for program in self.values()], names)
        found, state = Methods(), self._first.shared_state.for_variant()
        for key, program in self.items():
            if any(pruning.outputs_named(program.signature.calling, name) for name in names):
                found[key] = program.derived(functools.partial(pruning.keep_outputs, names=names), state)
            else:
                found[key] = program.with_state(state)
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one bundle, with each weight once. The state is saved as it was at export."""
        assert self._first
        programs = {name: (program.polymorphic, program.dynamism) for name, program in self.items()}
        bundle.save_methods(programs, path)


class _NoSuchMethod(ExportError, KeyError):
    __str__ = ExportError.__str__  # a KeyError would put the message in quotes


def state_of(modules: Collection[Module]) -> State:
    """Return the one state of the methods of a model, in which equal names are one tensor."""
    return State({name: array for module in modules for name, array in module.state.items()}, is_shared=True)


def families(programs: Mapping[str, Program]) -> list[list[str]]:
    """Return the names of the programs, grouped by the state that they have when they are put in one file."""
    groups: dict[int, list[str]] = {}
    for name, program in programs.items():
        groups.setdefault(id(program.shared_state.initial), []).append(name)
    return list(groups.values())


def shares_state(programs: Mapping[str, Program]) -> bool:
    """Whether several programs with state are of one model."""
    stateful = {name: program for name, program in programs.items() if program.signature.state}
    return len(families(stateful)) < len(stateful)


def with_fresh_state(programs: Mapping[str, Program]) -> dict[str, Program]:
    found = dict(programs)
    for names in families(programs):
        state = programs[names[0]].shared_state.fresh()
        found |= {name: programs[name].with_state(state) for name in names}
    return found


def with_distinct_state(programs: Mapping[str, Program]) -> dict[str, Program]:
    """Return the programs with other names for the state of a model, where an earlier model has the same."""
    found = dict(programs)
    ports = [program.signature.ports for program in programs.values()]
    taken: set[str] = set()
    for names in families(programs):
        old = programs[names[0]].shared_state
        clashing = [name for name in old.initial if name in taken and name != SEED]
        others = [*taken, *old.initial, *(name for each in ports for name in (*each.inputs, *each.outputs))]
        new_names = dict(zip(clashing, distinct(clashing, others), strict=True))
        state = State({new_names.get(name, name): x for name, x in old.initial.items()}, old.is_shared)
        taken.update(state.initial)
        for name in names if clashing else ():
            found[name] = programs[name].derived(
                functools.partial(Module.with_state_names, names=new_names), state
            )
    return found
