import pickle
import traceback

import pytest

import hlo_export
from hlo_export import errors


@pytest.mark.parametrize("name", errors.__all__)
def test_an_error_goes_by_its_public_name(name):
    kind = getattr(hlo_export, name)
    error = kind([]) if kind is hlo_export.LoweringError else kind("why")
    assert traceback.format_exception_only(error)[0].startswith(f"hlo_export.{name}")
    assert type(pickle.loads(pickle.dumps(error))) is kind
