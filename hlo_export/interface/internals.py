"""Every private torch name that the interface uses. It never imports torch."""

import sys
from collections.abc import Mapping
from typing import Any


def pytree_nodes() -> Mapping[type, Any]:
    """Return the classes that pytree knows. There are none while torch is not loaded."""
    return getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
