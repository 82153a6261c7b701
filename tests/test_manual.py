"""The manual shows what its examples give, and its reference is whole. `make docs` checks the links."""

import inspect
from pathlib import Path

import click
import pytest

import hlo_export
from hlo_export.cli import main
from tests import reference
from tests.harness.pages import run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [each for each in PAGES if "```python\n" in each.read_text()], ids=lambda x: x.name
)
def test_a_page_shows_what_its_examples_give(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("shown", ["2", "ShapeError: ..."])
def test_a_page_that_shows_something_else_fails(shown, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(f"```python\nprint(1)\n```\n```output\n{shown}\n```\n")
    with pytest.raises(AssertionError, match="the page shows"):
        run_page(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", reference.pages().items(), ids=lambda page: page[0].name)
def test_the_reference_is_up_to_date(page):
    path, text = page
    assert path.read_text() == text, "run `make reference`"


def test_each_parameter_of_a_public_function_is_described():
    for function in filter(inspect.isfunction, (getattr(hlo_export, name) for name in hlo_export.__all__)):
        names = [parameter.name for parameter in reference.parameters(function)]
        assert sorted(reference.described(function)) == sorted(names), function.__name__


def test_each_flag_has_a_help_text():
    options = [each for command in main.commands.values() for each in command.params]
    assert not [each.opts for each in options if isinstance(each, click.Option) and not each.help]


def test_the_reference_lists_every_public_name():
    listed = " ".join(reference.GROUPS.values()).split() + [error.__name__ for error in reference.errors()]
    assert sorted(listed) == sorted(hlo_export.__all__)
