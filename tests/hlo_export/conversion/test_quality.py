"""The measure of a quantised file, on arrays whose faults are known."""

import numpy as np
import pytest

from hlo_export.conversion.parts import parts_of
from hlo_export.conversion.quality import Yardstick

COUNTED = dict.fromkeys(["boxes", "scores", "labels"], (0, "count"))


@pytest.fixture
def random():
    return np.random.default_rng(0)


def measured(got, wanted):
    (quality,) = Yardstick([{"y": wanted}], {}).measure([{"y": got}])
    return quality


def head(random):
    """Boxes, the scores of one class, and those of classes that do not occur."""
    return random.random((1, 84, 200)) * np.array([640] * 4 + [1] + [1e-5] * 79)[:, None]


def test_scores_beside_boxes_are_a_part(random):
    wanted = head(random)
    assert list(map(str, parts_of([wanted]))) == ["[:, 0:4]", "[:, 4:84]"]
    assert list(map(str, parts_of([wanted.transpose(0, 2, 1)]))) == ["[:, :, 0:4]", "[:, :, 4:84]"]
    quality = measured(np.round(wanted / 2.5) * 2.5, wanted)
    assert quality.error < 0.01 and quality.loss == pytest.approx(1) and quality.is_gone
    assert "1 in [:, 4:84]" in str(quality)


def test_parts_need_not_be_neighbours(random):
    points = random.random((20, 51)) * np.tile([640, 640, 1], 17)
    assert parts_of([points])[1].channels == tuple(range(2, 51, 3))


@pytest.mark.parametrize("calls", [1, 2, 3, 8])
def test_logits_and_features_have_no_parts_by_chance(calls, random):
    for _ in range(20):
        bias = random.normal(size=10)
        assert not parts_of([bias + 0.01 * random.normal(size=(1, 10)) for _ in range(calls)])
        features = np.maximum(random.normal(size=(calls, 256, 3, 3)) + random.normal(size=(256, 1, 1)), 0)
        assert not parts_of([features])


def test_labels_show_what_an_offset_hides(random):
    wanted = random.normal(size=(200, 10)) - 100
    quality = measured(wanted + random.normal(size=wanted.shape), wanted)
    assert quality.error < 0.02 and quality.labels < 0.6 and quality.loss > 0.4
    assert measured(wanted + 0.01 * random.normal(size=wanted.shape), wanted).labels == 1


def test_a_background_does_not_hide_the_results(random):
    wanted = random.normal(size=(1, 400, 20))
    wanted[0, :, -1] = 10
    got = wanted.copy()
    wanted[0, :10, 3] = got[0, :6, 3] = 20
    quality = measured(got, wanted)
    assert quality.labels == 0.99 and quality.found == 0.6


def test_integers_are_labels_or_amounts(random):
    wanted = random.integers(255, size=1000)
    assert measured(np.where(np.arange(1000) < 100, wanted[::-1], wanted), wanted).labels == pytest.approx(
        0.9, abs=0.005
    )
    assert measured(wanted + 1, wanted).loss < 0.01
    assert measured(np.zeros(1000, bool), wanted < 12).is_gone


def test_masks_are_left_out_and_a_nan_is_not():
    wanted = np.array([1, 2, -np.inf, np.finfo("f").min, np.nan], "f")
    assert measured(np.array([1, 2, 0, 0, 0], "f"), wanted).error == 0
    assert measured(np.array([1, np.nan, 0, 0, 0], "f"), wanted).is_gone


def detections(random):
    return {
        "boxes": 640 * random.random((20, 4)),
        "scores": np.linspace(0.99, 0.05, 20),
        "labels": random.integers(80, size=20),
    }


@pytest.mark.parametrize(
    ("rows", "found"),
    [(range(19, -1, -1), 1), (range(10), 1), (range(1, 20), 0.9), ([], 0)],
    ids=["in another order", "without the faint ones", "without the best", "none"],
)
def test_results_are_found_again_wherever_they_are(rows, found, random):
    wanted = detections(random)
    got = {name: x[list(rows)] for name, x in wanted.items()}
    qualities = Yardstick([wanted], COUNTED).measure([got])
    assert [(each.found, each.is_gone) for each in qualities] == [(found, not found)] * 3


def test_another_label_is_another_result(random):
    wanted = detections(random)
    got = {**wanted, "labels": wanted["labels"] + (np.arange(20) < 2), "boxes": wanted["boxes"] + 3}
    boxes, _, _ = Yardstick([wanted], COUNTED).measure([got])
    assert boxes.found == 0.8 and boxes.added == 0.2 and 0 < boxes.error < 0.02


def test_a_ranking_of_fixed_length_is_matched_too(random):
    wanted = np.column_stack(list(detections(random).values()))[None]
    quality = measured(wanted[:, [1, 0, *range(2, 20)]], wanted)
    assert quality.found == 1 and quality.loss == 0


def test_results_where_there_were_none_are_added(random):
    got = detections(random)
    qualities = Yardstick([{name: x[:0] for name, x in got.items()}], COUNTED).measure([got])
    assert [(each.found, each.loss) for each in qualities] == [(None, 1)] * 3
