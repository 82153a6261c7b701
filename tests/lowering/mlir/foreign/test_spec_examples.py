"""Each op's example from the spec, as jaxlib's bindings quote it, against XLA."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from jax.extend.mlir.dialects import stablehlo

import hlo_export
from lowering.mlir import bindings
from lowering.mlir.bindings import ir
from lowering.mlir.foreign import entry  # noqa: F401
from lowering.mlir.foreign.importer import HANDLERS
from tests.harness.foreign import check_text, drawn

OPS = {
    kind.OPERATION_NAME.removeprefix("stablehlo."): inspect.cleandoc(kind.__doc__ or "")
    for name, kind in vars(stablehlo).items()
    if name.endswith("Op") and hasattr(kind, "OPERATION_NAME")
}
NOT_IN_THE_SPEC = """return broadcast create_token cross-replica-sum dot einsum real_dynamic_slice
set_dimension_size torch_index_select unary_einsum async_start async_done""".split()
# Their examples are missing or faulty, or XLA cannot run them. The tests beside this file have them.
ELSEWHERE = """after_all composite custom_call get_tuple_element tuple if sort while uniform_dequantize
uniform_quantize dot_general case dynamic_conv dynamic_pad""".split()
ONLY_IN_NEWER_JAXLIB = ("collective_reduce", "fma")
SPECIFIED = sorted(OPS.keys() - {*NOT_IN_THE_SPEC, *ONLY_IN_NEWER_JAXLIB})
IMPORTED = [name for name in SPECIFIED if f"stablehlo.{name}" in HANDLERS or name == "custom_call"]
ON_64_BITS = ("bitcast_convert",)  # LiteRT has no kernels for float64
POSITIVE = "batch_norm_grad batch_norm_inference log log_plus_one power rsqrt sqrt divide remainder".split()


def as_module(example):
    """The example leaves its operands undeclared, and MLIR's complaints tell their types."""
    example = re.sub(r"//.*", "", example.partition("// Same in generic form")[0])
    defined = re.findall(r"%\w+(?=(?:,\s*%\w+)*\s*=|: tensor)", example)
    results = re.findall(r"%\w+", re.findall(r"^((?:%\w+,?\s*)+)=", example, re.MULTILINE)[-1])
    operands = [name for name in dict.fromkeys(re.findall(r"%\w+", example)) if name not in defined]
    types = dict.fromkeys(operands + results, "none")
    while True:
        listed = ", ".join(types[name] for name in results)
        header = f"func.func @main({', '.join(f'{name}: {types[name]}' for name in operands)}) -> ({listed})"
        text = f"{header} {{{example}\nreturn {', '.join(results)} : {listed}\n}}"
        try:
            with bindings.context():
                ir.Module.parse(text)
            return text
        except ir.MLIRError as error:
            found = re.search(
                r"value '(%\w+)' expects different type than prior uses: '(.*)' vs '(.*)'", str(error)
            )
            if not found or types.get(found[1]) != "none":
                raise
            types[found[1]] = found[3] if found[2] == "none" else found[2]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in IMPORTED if name not in ELSEWHERE])
def test_the_example_matches_xla(name):
    example = re.search(r"```mlir(.*?)```", OPS[name], re.DOTALL)[1]
    example = re.sub(r"array<i64: \[(.*?)\]>", r"array<i64: \1>", example)  # a slip in select_and_scatter's
    text = as_module(example if name in ON_64_BITS else example.replace("f64", "f32"))
    random = np.random.default_rng(0)
    arrays = [drawn(random, spec.shape, spec.element) for spec in hlo_export.load(text).signature.inputs]
    if name in POSITIVE:
        arrays = [np.abs(x) + 1 for x in arrays]
    if name in ("cholesky", "triangular_solve"):
        arrays[0] = arrays[0] @ arrays[0].T + np.eye(3, dtype=arrays[0].dtype)
    check_text(text, *arrays, on_litert=name not in ON_64_BITS)


def test_the_manual_counts_the_ops_and_names_the_rest():
    manual = (Path(__file__).parents[4] / "docs/operators.md").read_text()
    assert f"{len(IMPORTED)} of the" in manual
    assert not [name for name in SPECIFIED if name not in IMPORTED and f"`{name}`" not in manual]
