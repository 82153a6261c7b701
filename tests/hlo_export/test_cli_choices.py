"""The command spells out its choices, so that `--help` need not import the converter."""

import pytest

from hlo_export.artifacts.program import DYNAMISMS
from hlo_export.cli import main
from hlo_export.conversion.quantization import MODES


@pytest.mark.parametrize(("name", "wanted"), [("quantize", MODES), ("dynamism", DYNAMISMS)])
def test_the_command_offers_the_choices_of_the_library(name, wanted):
    options = [each for command in main.commands.values() for each in command.params if each.name == name]
    assert {tuple(option.type.choices) for option in options} == {tuple(wanted)}
