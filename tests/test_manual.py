"""The manual shows what its examples give, and its reference is whole. `make docs` checks the links."""

from pathlib import Path

import pytest

import hlo_export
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


def test_the_reference_lists_every_public_name():
    listed = " ".join(reference.GROUPS.values()).split() + [error.__name__ for error in reference.errors()]
    assert sorted(listed) == sorted(hlo_export.__all__)
