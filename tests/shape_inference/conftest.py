import pytest

from shape_inference import problems, regions, smt


@pytest.fixture
def fresh_answers():
    """Answers are kept for the process, so those of a patched solver must not outlive the test."""
    caches = (
        problems._at_a_glance,
        problems._is_impossible,
        problems._solve,
        problems._upper_bound,
        regions._cases,
    )
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=["every point", "z3"])
def either_method(request, monkeypatch, fresh_answers):
    """Small ranges let brute force check the methods that otherwise only wide ones reach."""
    if request.param == "z3":
        monkeypatch.setattr(problems, "every_point", lambda *_: None)


@pytest.fixture
def solver_gives_up(monkeypatch, fresh_answers):
    monkeypatch.setattr(smt, "solve", lambda *_: smt.UNKNOWN)
    monkeypatch.setattr(smt, "quick_verdict", lambda *_: None)
