import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HLO_EXPORT_CACHE"] = "off"
os.environ.setdefault("HLO_EXPORT_CHECK_PASSES", "1")

import pytest
import torch

from tests.harness import oldest_litert, sampling

# The workers of xdist inherit it, so they agree even if a commit is made meanwhile.
os.environ["TEST_SEED"] = sampling.SEED

if OLDEST_LITERT := os.environ.get("OLDEST_LITERT_PYTHON"):
    oldest_litert.install(OLDEST_LITERT)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _print_seed(reporter):
    reporter.write_line(f"sample seed {sampling.SEED}: repeat it with TEST_SEED={sampling.SEED}")


def pytest_sessionstart(session):
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        _print_seed(reporter)


def pytest_terminal_summary(terminalreporter):
    _print_seed(terminalreporter)


def pytest_collection_modifyitems(items):
    for item in sampling.unpicked(items, sampling.SEED):
        item.add_marker(pytest.mark.unpicked)
    for reason, parts in oldest_litert.GAPS.items() if OLDEST_LITERT else ():
        for item in items:
            if any(part in item.nodeid for part in parts):
                item.add_marker(pytest.mark.xfail(reason=reason))
