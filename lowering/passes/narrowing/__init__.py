"""Computing only the rows that a slice or an index picks.

The pick moves up through each op that works row by row and that nothing else reads. Where it stops, the whole
tensor is computed and the rows are picked from that. Where a reshape has merged their axis with others, a
`Place` says which factor of it they are.
"""

from lowering.ir import Module, Op
from lowering.passes.narrowing.picks import Pick, pick_of
from lowering.passes.narrowing.planning import PRODUCTS, NarrowingPlan, Planner
from lowering.passes.narrowing.rebuilding import Narrower
from shape_inference import SizeEnv, lt

_MOST_ROUNDS = 3  # picks that meet become one, which can then go further


def _saves_half(sizes: SizeEnv, pick: Pick) -> bool:
    """Return whether `pick` is never empty, and takes at most half of the rows at typical sizes."""
    count = sizes.typical(pick.count)
    length = sizes.typical(pick.rows.place.length)
    if count is None or length is None:
        return False
    return 2 * count <= length and sizes.proves(lt(0, pick.count))


def _plans(module: Module) -> dict[Op, tuple[Pick, NarrowingPlan]]:
    """Return the picks that are worth moving, with their plans, by the op that picks."""
    picks = [pick for op in reversed(module.main.ops) if (pick := pick_of(op))]
    planner = Planner(module.sizes, module.main)
    plans = {}
    taken: set[Op] = set()  # the ops that some plan narrows
    for pick in picks:
        x = pick.op.operands[0]
        if pick.op in taken or len(planner.users[x]) > 1 or not _saves_half(module.sizes, pick):
            continue
        plan = planner.plan(x, pick.rows, pick.op)
        if any(op.kind in PRODUCTS for op in plan.steps):
            plans[pick.op] = pick, plan
            taken.update(plan.steps)
    return plans


def narrow_to_picks(module: Module) -> Module:
    """Return `module` with each pick moved up, if that makes a matrix product smaller."""
    for _ in range(_MOST_ROUNDS):
        plans = _plans(module)
        if not plans:
            break
        module = Narrower(module.sizes, plans).run(module)
    return module
