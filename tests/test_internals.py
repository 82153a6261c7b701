"""The private names of torch and jaxlib that we rely on, and those of our own."""

import ast
import collections
import functools
import importlib.util
import inspect
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from hlo_export.capture import internals
from hlo_export.interface.internals import pytree_nodes
from hlo_export.runtime.xla import jaxlib
from hlo_export.runtime.xla.devices import CPU
from lowering.aten import internals as torch_internals

ROOT = Path(__file__).parents[1]
LAYERS = ["shape_inference", "lowering", "hlo_export"]
FRAMEWORKS = ("torch", "torch_xla", "jax", "jaxlib")
aten = torch.ops.aten


@functools.cache
def nodes():
    files = [file.relative_to(ROOT) for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    return [(file, node) for file in files for node in ast.walk(ast.parse((ROOT / file).read_bytes()))]


def may_use_private_names(file):
    return file.stem in ("internals", "jaxlib")


def imports():
    for file, node in nodes():
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((file, (prefix + alias.name).split(".")) for alias in node.names)


def test_no_module_reaches_into_the_private_attributes_of_another():
    owners, uses = collections.defaultdict(set), []
    for file, node in nodes():
        if isinstance(node, ast.FunctionDef):
            owners[node.name].add(file)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls"):
            owners[node.attr].add(file)
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            uses.append((file, ast.unparse(node.value), node.attr))
    foreign = ("aten", "torch", "sys", "super()")
    assert not [
        (file, base, name)
        for file, base, name in uses
        if name not in ("_make", "_replace")  # which named tuples mean to be public
        and owners[name]
        and file not in owners[name]
        and not base.startswith(foreign)
    ]
    assert not [(file, name) for file, name in imports() if name[0] in LAYERS and re.match("_[^_]", name[-1])]


def test_each_private_name_is_imported_in_one_place():
    private = [
        (file, ".".join(name))
        for file, name in imports()
        if name[0] in FRAMEWORKS and any(part.startswith("_") for part in name)
    ]
    assert not [(file, name) for file, name in private if not may_use_private_names(file)]
    assert len(private) == len({name for _, name in private})


def private_uses(nodes, modules):
    """Return each private name that is reached from `modules`, or by a string that starts with one."""
    found = []
    for file, node in nodes:
        if isinstance(node, ast.Attribute):
            name = ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value
        else:
            continue
        is_private = (
            re.fullmatch(r"[\w.]*\._[a-zA-Z][\w.]*", name) and name.partition(".")[0] in modules[file]
        )
        if is_private and not name.startswith("torch.ops."):  # an op's name is part of its schema
            found.append((file, name))
    return found


def framework_names(nodes):
    """Return, for each file, the names in it that stand for a framework or for something from one."""
    names = collections.defaultdict(lambda: set(FRAMEWORKS))
    for file, node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = getattr(node, "module", None) or alias.name
                if source.partition(".")[0] in FRAMEWORKS or source.endswith(".internals"):
                    names[file].add(alias.asname or alias.name)
    return names


def test_private_attributes_of_torch_and_jaxlib_are_used_only_in_their_files():
    uses = private_uses(nodes(), framework_names(nodes()))
    assert not [(file, name) for file, name in uses if not may_use_private_names(file)]


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.Generator()",
        "import torch.nn.functional as F; F._pad",
        "from hlo_export.capture.internals import layers; layers._detect",
        "sys.modules['torch.utils._pytree']",
    ],
)
def test_the_search_finds_a_private_attribute(code):
    parsed = [("a.py", node) for node in ast.walk(ast.parse(code))]
    assert private_uses(parsed, framework_names(parsed))


def test_the_names_that_we_keep_as_text_are_still_there():
    assert callable(getattr(internals.transformer_layers, internals.CAUSAL_MASK_TEST))
    assert callable(getattr(torch, internals.CHECK_PREFIX))
    assert vars(torch.nn.Module()).keys() >= set(internals.MODULE_TABLES)
    assert internals.CONTROL_FLOW_FOLDER in inspect.getfile(torch.while_loop)
    assert all(map(importlib.util.find_spec, internals.TRACING_PACKAGES))
    assert tuple in pytree_nodes()


def test_ops_still_tell_their_schema_and_decomposition():
    assert torch_internals.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert all(
        map(
            torch_internals.decomposition_of,
            (aten.hardshrink.default, aten.hstack.default, torch.ops.prims.add.default),
        )
    )
    assert torch_internals.has_kernel(aten.mm.default, "AutocastCPU")


def test_tensors_still_tell_their_storage():
    x = torch.zeros(3)
    assert (
        torch_internals.storage_id(x[1:])
        == torch_internals.storage_id(x)
        != torch_internals.storage_id(x + 1)
    )


def test_a_shape_env_still_has_the_methods_that_we_replace():
    parameters = inspect.signature(torch_internals.ShapeEnv.evaluate_sym_node).parameters
    assert list(parameters)[1] == "sym_node" and "fallback_value" in parameters
    for name in ("_maybe_evaluate_static", "guard_or_defer_runtime_assert"):
        assert hasattr(torch_internals.ShapeEnv, name)


def test_a_module_is_still_called_through_the_method_that_we_replace():
    with mock.patch.object(torch.nn.Module, internals.MODULE_CALL, lambda module, x: "replaced"):
        assert torch.nn.ReLU()(0) == "replaced"


def test_an_exported_program_still_keeps_its_guards_as_source():
    class Net(torch.nn.Module):
        def forward(self, x):
            return x.view(-1, 3)

    program = torch.export.export(Net(), (torch.zeros(9),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert any("% 3" in source for source in internals.guard_sources(program))


def test_our_xla_client_reads_aligned_memory_in_place_and_reloads_what_it_compiled():
    array = jaxlib.aligned_copy(np.ones(4, np.float32))
    (shared,) = CPU.put([array])
    assert shared.unsafe_buffer_pointer() == array.ctypes.data
    code = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
        %y = stablehlo.negate %x : tensor<4xf32>
        return %y : tensor<4xf32>
    }"""
    executable = CPU.reloaded(CPU.compile(code))
    assert CPU.fetch(executable.execute([shared])[0]).tolist() == [-1] * 4
