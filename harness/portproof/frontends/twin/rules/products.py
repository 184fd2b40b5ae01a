"""Matrix products and linear algebra."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def product(call: Call) -> torch.Tensor:
    left, right = call.tensors()
    left = left.mH if call.get("adj_x") else left.mT if call.get("transpose_a") else left
    right = right.mH if call.get("adj_y") else right.mT if call.get("transpose_b") else right
    return left @ right


@rule("Einsum")
def einsum(call: Call) -> torch.Tensor:
    return torch.einsum(call["equation"], *call.tensors())


@rule("MatrixInverse")
def inverse(call: Call) -> torch.Tensor:
    return torch.linalg.inv(call.tensor().mH if call["adjoint"] else call.tensor())


@rule("MatrixDeterminant")
def determinant(call: Call) -> torch.Tensor:
    return torch.linalg.det(call.tensor())


@rule("LogMatrixDeterminant")
def log_determinant(call: Call) -> list[torch.Tensor]:
    return list(torch.linalg.slogdet(call.tensor()))


@rule("Cholesky")
def cholesky(call: Call) -> torch.Tensor:
    return torch.linalg.cholesky(call.tensor())


@rule("MatrixSolve")
def solve(call: Call) -> torch.Tensor:
    matrix, right = call.tensors()
    return torch.linalg.solve(matrix.mH if call["adjoint"] else matrix, right)


@rule("MatrixTriangularSolve")
def solve_triangular(call: Call) -> torch.Tensor:
    matrix, right = call.tensors()
    upper = call["lower"] == call["adjoint"]
    return torch.linalg.solve_triangular(matrix.mH if call["adjoint"] else matrix, right, upper=upper)


@rule("Svd")
def singular_values(call: Call) -> list[torch.Tensor | None]:
    """A pair of vectors may have the opposite sign to TensorFlow's, as it may in the port."""
    if not (call["compute_uv"] and (call.uses(1) or call.uses(2))):
        return [torch.linalg.svdvals(call.tensor()), None, None]
    left, values, right = torch.linalg.svd(call.tensor(), call["full_matrices"])
    return [values, left, right.mH]


@rule("Qr")
def orthogonalise(call: Call) -> list[torch.Tensor]:
    return list(torch.linalg.qr(call.tensor(), "complete" if call["full_matrices"] else "reduced"))


@rule("SelfAdjointEigV2")
def eigenvalues(call: Call) -> list[torch.Tensor]:
    # Both read only the lower triangle, but only TensorFlow's gradient stays in it.
    return list(torch.linalg.eigh(call.tensor().tril() + call.tensor().tril(-1).mH))
