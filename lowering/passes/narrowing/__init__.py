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
    count, length = sizes.typical(pick.count), sizes.typical(pick.rows.place.length)
    return (
        count is not None and length is not None and 2 * count <= length and sizes.proves(lt(0, pick.count))
    )


def _plans(module: Module) -> dict[Op, tuple[Pick, NarrowingPlan]]:
    picks = [pick for op in reversed(module.main.ops) if (pick := pick_of(op))]
    planner, plans, taken = Planner(module.sizes, module.main), {}, set[Op]()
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
    """Only picks that spare a product are moved."""
    for _ in range(_MOST_ROUNDS):
        if not (plans := _plans(module)):
            break
        module = Narrower(module.sizes, plans).run(module)
    return module
