"""Comparing a graph with the printer's text."""

import textwrap

from lowering.ir.printing import format_graph


def assert_prints(graph, lines):
    got = format_graph(graph, locations=False)
    assert got == textwrap.dedent(lines).strip(), f"the graph is\n{got}\n"
