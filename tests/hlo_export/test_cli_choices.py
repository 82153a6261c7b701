"""The command spells out its choices, so that `--help` need not import the converter."""

import pytest

from hlo_export.artifacts.program import DYNAMISMS
from hlo_export.cli import main
from hlo_export.conversion.quantization import MODES
from hlo_export.conversion.targets import TARGETS
from hlo_export.interface.task import IMAGE_TASKS, TEXT_TASKS

TASKS = (*IMAGE_TASKS, *TEXT_TASKS, "generation", "embedding")


@pytest.mark.parametrize(
    ("name", "wanted"), [("quantize", MODES), ("dynamism", DYNAMISMS), ("target", TARGETS), ("task", TASKS)]
)
def test_the_command_offers_the_choices_of_the_library(name, wanted):
    exporting = main.commands["export"], main.commands["convert"]
    options = [each for command in exporting for each in command.params if each.name == name]
    assert {frozenset(option.type.choices) for option in options} == {frozenset(wanted)}
