"""Sparse tensors that a model holds or makes, and factorisations of which only the values are used."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from tests.harness import BATCH, Case, check, f32, i64

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "error::hlo_export.SizeLimitWarning")
NODES, EDGES = Dim("nodes", min=2, max=400), Dim("edges", min=1, max=900)
GRAPH = f32(NODES, 3), i64(2, EDGES, high=NODES), f32(EDGES, low=0.5)


class Holding(torch.nn.Module):
    def __init__(self, function, layout=torch.sparse_coo):
        super().__init__()
        self.function = function
        self.register_buffer("bank", (torch.arange(12.0).view(3, 4) % 3).to_sparse(layout=layout))

    def forward(self, x):
        return self.function(self.bank, x)


def on_graph(function):
    return Case(lambda x, edges, w: function(torch.sparse_coo_tensor(edges, w, (len(x), len(x))), x), *GRAPH)


def merged(matrix, x):
    matrix = matrix.coalesce()
    return matrix.indices(), matrix.values()


CASES = {
    "product": Case(Holding(lambda bank, x: bank @ x), f32(4, NODES)),
    "transposed": Case(Holding(lambda bank, x: torch.sparse.mm(bank.t() * 2, x)), f32(3, NODES)),
    "on_the_right": Case(Holding(lambda bank, x: x @ bank), f32(NODES, 3)),
    "vector": Case(Holding(lambda bank, x: torch.mv(bank, x[0]) / bank.shape[0]), f32(BATCH, 4)),
    "linear": Case(Holding(lambda bank, x: F.linear(x, bank)), f32(NODES, 4)),
    "densified": Case(Holding(lambda bank, x: x @ bank.to_dense()), f32(NODES, 3)),
    "skips_zeros": Case(Holding(lambda bank, x: torch.mm(bank, x.relu().log())), f32(4, NODES)),
    "from_edges": on_graph(torch.sparse.mm),
    "added": on_graph(lambda a, x: torch.sparse.addmm(x, a.t().to(x.device) / 2, x, beta=0.5)),
    "degrees": on_graph(lambda a, x: torch.sparse.sum(a, 1).to_dense()[:, None] * x),
    "dense": on_graph(lambda a, x: a.to_dense() if a.is_sparse else x),
    "merged": on_graph(merged),
    "from_dense": Case(lambda x: torch.spmm(x.relu().to_sparse(), x.T), f32(BATCH, 3)),
    "of_dense_tensors": Case(lambda x: torch.sparse.mm(x, x.T), f32(BATCH, 3)),
    "squeezed_values": Case(
        lambda x, edges, w: torch.sparse_coo_tensor(edges, w.squeeze(), (len(x), len(x))) @ x, *GRAPH
    ),
    "batched": Case(lambda x: torch.bmm(x.relu().to_sparse(), x), f32(BATCH, 3, 3)),
    "singular_values": Case(lambda x: torch.svd(x)[1] + torch.linalg.svd(x).S + x.svd().S, f32(BATCH, 3)),
    "eigenvalues": Case(lambda x: torch.linalg.eigh(x.T @ x).eigenvalues, f32(BATCH, 3), atol=1e-4),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    check(CASES[name], "tflite")


def test_compressed_rows():
    model, x = Holding(lambda bank, x: bank @ x, torch.sparse_csr).eval(), torch.randn(4, 2)
    torch.testing.assert_close(hlo_export.export_to_stablehlo(model, (x,))(x), model(x))


def test_another_op_on_a_sparse_tensor_is_refused_with_its_line():
    with pytest.raises(hlo_export.CaptureError, match=r"(?s)softmax.*test_sparse.py.*to_dense"):
        on_graph(lambda a, x: torch.sparse.softmax(a, 1) @ x).export()


def test_a_sparse_result_is_refused():
    with pytest.raises(hlo_export.ExportError, match="dense"):
        on_graph(lambda a, x: a).export()


@pytest.mark.parametrize("function", [lambda x: torch.svd(x).V, lambda x: x * torch.linalg.eigh(x)[1].sum()])
def test_vectors_that_reach_the_result_are_refused(function):
    with pytest.raises(hlo_export.LoweringError, match=r"(?s)signs of these vectors.*test_sparse.py"):
        Case(function, f32(3, 3)).export()
