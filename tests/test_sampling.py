"""The sample that `make test` runs."""

import dataclasses
import subprocess

import pytest

from tests.harness.sampling import seed_of, unpicked


@dataclasses.dataclass(frozen=True, eq=False)
class Item:
    nodeid: str
    mark: pytest.MarkDecorator | None = None

    def get_closest_marker(self, name):
        return self.mark if self.mark and self.mark.name == name else None


FORMS = [
    Item(f"a.py::test_forms[{case}-{form}]", pytest.mark.sampled)
    for case in range(6)
    for form in ("polymorphic", "padded", "bounded")
]
MODELS = [Item(f"b.py::test_models[{case}]", pytest.mark.sampled(one_in=5)) for case in range(10)]
PLAIN = [Item(f"c.py::test_plain[{case}]") for case in range(4)]
ITEMS = FORMS + MODELS + PLAIN


def picked(items, seed):
    return set(items) - unpicked(items, seed)


def test_each_sample_is_small_and_together_they_hold_every_case():
    samples = [picked(ITEMS, seed) for seed in range(100)]
    assert {len(sample) for sample in samples} == {2 + 2 + 4}
    assert set().union(*samples) == set(ITEMS)


@pytest.mark.parametrize("seed", range(5))
def test_a_file_alone_has_the_same_sample_and_a_case_alone_runs(seed):
    assert picked(MODELS, seed) == picked(ITEMS, seed) & set(MODELS)
    assert all(picked([item], seed) == {item} for item in ITEMS)


def test_the_seed_is_the_given_one_or_the_commit_or_zero(tmp_path, monkeypatch):
    def commit():
        author = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *author, "commit", "-q", "--allow-empty", "-m", "a"], cwd=tmp_path, check=True)
        return seed_of(tmp_path)

    for name in ("TEST_SEED", "GIT_DIR", "GIT_INDEX_FILE"):  # git sets the last two for its hooks
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert seed_of(tmp_path) == "0"
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert len({"0", commit(), commit()}) == 3
    monkeypatch.setenv("PATH", "")
    assert seed_of(tmp_path) == "0"
    monkeypatch.setenv("TEST_SEED", "abc")
    assert seed_of(tmp_path) == "abc"
