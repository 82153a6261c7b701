import pytest

from tests.generated.checking import GENERATORS, check
from tests.harness import TARGETS


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_random_model_is_served_at_every_size(kind, seed):
    check(kind, seed, TARGETS[seed % len(TARGETS)])
