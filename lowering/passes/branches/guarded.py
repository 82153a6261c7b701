"""A graph in which each op has a guard: the condition on the sizes under which it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lowering.ir import Graph, Op, Tensor, Trait, define, inputs_of
from shape_inference import Condition, DimRange, Size, all_of, any_of, names_in
from shape_inference.conditions import condition_names

ALWAYS, NEVER = all_of(), any_of()

define("choose", 2, "test", Trait.COPIES)  # its first operand where the test holds, and otherwise its second


@dataclass
class Guarded:
    graph: Graph
    dims: dict[str, DimRange]
    when: dict[Op, Condition] = field(default_factory=dict)  # the guards of the ops that do not always run
    is_merged: bool = False  # otherwise it is a plain graph already
    numbers: Sequence[Size] = ()  # results that are sizes

    def condition_of(self, op: Op | None) -> Condition:
        return self.when.get(op, ALWAYS) if op else ALWAYS

    def needed(self, ops: Sequence[Op]) -> list[Op]:
        """Return `ops`, which end the graph, without those that no result or check depends on."""
        live: set[Tensor] = set(self.graph.results)
        names = set(names_in(*self.numbers))
        kept = []
        has_counts = any(op.name == "bind_size" for op in ops)
        for op in reversed(ops):
            if op.name == "bind_size":
                if op.attributes["name"] not in names:
                    continue
                names |= names_in(self.dims[op.attributes["name"]].limit or 0)
            elif op.results and live.isdisjoint(op.results):
                continue
            kept.append(op)
            live.update(inputs_of(op))
            if has_counts:
                names |= condition_names(self.condition_of(op)) | _names_used(op)
        return kept[::-1]


def _names_used(op: Op) -> set[str]:
    names = set(names_in(*(size for x in op.results for size in x.shape)))
    names |= names_in(*(size for shape in op.sizes for size in shape))
    if op.name == "choose":
        names |= condition_names(op.attributes["test"])
    return names.union(*(_names_used(inner) for region in op.regions for inner in region.ops))
