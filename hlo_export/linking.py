"""Making programs of captures, and giving one state to those of one model that were exported apart."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from hlo_export.artifacts.methods import state_of
from hlo_export.artifacts.program import Origin, Program, Recipe
from hlo_export.artifacts.state import State
from hlo_export.interface.signature import METHOD
from lowering.ir.stages import stage


def programs_of(
    exports: Mapping[str, Any], dynamisms: Mapping[str, str], are_methods: bool
) -> dict[str, Program]:
    """Return a program for each `capture.records.Export`. State of one name is one tensor."""
    state = state_of([export.module for export in exports.values()])
    state = state if are_methods else State(state.initial)
    programs = {}
    for name, (request, module, shared, record) in exports.items():
        if request.method:
            module = dataclasses.replace(module, metadata={**module.metadata, METHOD: request.method})
        origin = Origin(request.root, request.example, shared.names, shared.check)
        programs[name] = Program(module, dynamisms[name], origin, state, Recipe(request, record))
    return programs


def linked(programs: Mapping[str, Program]) -> dict[str, Program]:
    """Return the programs as methods of one model, as far as they reach the same state."""
    found = dict(programs)
    recipes = {name: program.recipe for name, program in programs.items() if program.recipe}
    records = list(dict.fromkeys(recipe.record for recipe in recipes.values()))
    if len(records) < 2:
        return found
    from hlo_export.capture import joint  # it imports torch, which loaded programs do not need

    for group in joint.related(records):
        members = {name: recipe for name, recipe in recipes.items() if recipe.record in group}
        for name in members:
            assert programs[name].polymorphic  # which checks that its weights are as they were
        with stage("export"), warnings.catch_warnings(action="ignore"):  # the exports have given them
            captured = joint.capture_together(
                {name: (each.request, each.record) for name, each in members.items()}
            )
        dynamisms = {name: programs[name].dynamism for name in members}
        for name, program in programs_of(captured, dynamisms, are_methods=True).items():
            for edit in members[name].edits:
                program = program.derived(edit)
            found[name] = program
    return found
