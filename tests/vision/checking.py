"""One export of a family's model, compared with eager on each target."""

import copy
import warnings

import torch
from torch.utils._pytree import tree_leaves

import hlo_export
from hlo_export.tflite import LateShapeWarning

TARGETS = {
    "XLA": lambda program: program,
    "XLA, padded": lambda program: hlo_export.Program(program.polymorphic, "padded"),
    "TFLite": lambda program: hlo_export.to_tflite(program.bytecode()),
    "TFLite, unpadded": lambda program: hlo_export.to_tflite(program.bytecode(), fixed_size=False),
}
TOLERANCE = 1e-3  # of an output's largest value


class Exported:
    def __init__(self, family):
        torch.manual_seed(0)
        model = family.build().eval()
        eager, calls = copy.deepcopy(model), [family.inputs(*size) for size in family.sizes]
        with torch.no_grad():
            self.trials = [(call, tree_leaves(eager(**call))) for call in calls[1:]]
        with warnings.catch_warnings(action="error", category=hlo_export.SizeLimitWarning):
            self.program = hlo_export.export_to_stablehlo(
                model, (), calls[0], dynamic_shapes=family.dynamic_shapes
            )

    def check(self, target):
        """Returns what it ran."""
        with warnings.catch_warnings(action="ignore", category=LateShapeWarning):
            run = TARGETS[target](self.program)
        assert not run.signature.state
        for call, wanted in self.trials:
            for got, want in zip(tree_leaves(run(**call)), wanted, strict=True):
                scale = float(want.abs().max()) if want.numel() and want.is_floating_point() else 0
                torch.testing.assert_close(got, want, rtol=0, atol=TOLERANCE * scale)
        return run
