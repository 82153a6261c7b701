"""What all the traces and eager runs of one export share."""

import dataclasses
from collections.abc import Callable

import torch

from hlo_export.capture.backward import AutogradUse
from hlo_export.capture.patches import Patches
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.fakes import Fakes
from hlo_export.capture.tracing.watcher import Watcher
from lowering.aten.dispatch import Rules


@dataclasses.dataclass
class Session:
    rules: Rules
    patches: Patches
    snapshot: Snapshot
    watcher: Watcher
    # Whether eager has taken the example's arguments, so that no op need be checked by itself.
    trusts_example: bool = False
    is_left_over: Callable[[torch.Tensor], bool] = lambda x: False  # by the first eager run
    fakes: Fakes = dataclasses.field(default_factory=Fakes)
    autograd: AutogradUse = dataclasses.field(default_factory=AutogradUse)

    def instrument_what_ran(self) -> bool:
        """Give hooks to each function that has run without. Return whether there was one."""
        return any([self.patches.instrument(function) for function in self.watcher.take_functions()])  # noqa: C419
