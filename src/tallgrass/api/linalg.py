"""The public functions of linear algebra."""

from typing import Literal, Unpack

import dask.array as da

from tallgrass.api.operation import operation
from tallgrass.data.read import Data, read
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.linalg import lstsq as least_squares
from tallgrass.linalg import pca as principal
from tallgrass.linalg import power
from tallgrass.linalg import project as projection
from tallgrass.linalg import qr as factorisation
from tallgrass.linalg import svd as singular
from tallgrass.linalg.core.cells import weights_of

SpectralMethod = Literal["auto", "exact", "randomized"]


@operation
def lstsq(
    A: Data,
    b: Data,
    method: Literal["auto", "qr", "svd"] = "auto",
    rcond: float | None = None,
    refine: bool | None = None,
    **job: Unpack[JobOptions],
) -> Plan[least_squares.LeastSquares]:
    """Find the shortest x that minimises ‖A x - b‖, in one pass.

    Args:
        A: The matrix. No intercept is added.
        b: The target, or one target in each column.
        method: "qr" uses Householder reflections throughout, and "auto" faster ways where they keep
            the digits. "svd" solves through the SVD at full rank too.
        rcond: Take singular values of A up to this share of the largest as zero. By default the rank is
            decided on scaled columns, so that their units don't matter.
        refine: At full rank, spend more passes on the last digits. By default, where that is nearly free or
            few digits would be left.
    """
    targets = read(b)
    arguments = {"targets": None if targets.vector else targets.width, "method": method, "rcond": rcond}
    arguments["refine"] = refine
    return Plan(least_squares.lstsq, least_squares.LeastSquares, read(A).beside(targets), arguments, job)


@operation
def qr(A: Data, **job: Unpack[JobOptions]) -> Plan[factorisation.QR]:
    """Factor A into an orthonormal Q and an upper triangular R.

    Args:
        A: The matrix.
    """
    return Plan(factorisation.qr, factorisation.QR, read(A), {}, job)


@operation
def pinv(A: Data, **job: Unpack[JobOptions]) -> Plan[da.Array]:
    """Find the Moore-Penrose pseudoinverse, as a lazy array of columns by rows.

    Args:
        A: The matrix.
    """
    return Plan(factorisation.pinv, factorisation.Pseudoinverse, read(A), {}, job)


@operation
def svd(
    A: Data,
    k: int | None = None,
    method: SpectralMethod = "auto",
    tol: float = 1e-4,
    *,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[singular.SVD]:
    """Find the largest singular values of A, and their vectors.

    Args:
        A: The matrix.
        k: How many to find. By default, all.
        method: "exact" takes one pass, at a cost that grows with the square of the columns.
            "randomized" iterates. "auto" takes the cheaper.
        tol: The most that each residual norm may be, relative to its own singular value.
        seed: The seed of the randomized method.
    """
    arguments = {"k": k, "method": method, "tol": tol, "seed": seed}
    return Plan(singular.svd, singular.SVD, read(A), arguments, job)


@operation
def pca(
    A: Data,
    k: int | float | None = None,
    scale: bool = False,
    method: SpectralMethod = "auto",
    tol: float = 1e-4,
    *,
    column_weights: str | Data = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[principal.PCA]:
    """Find the principal components of the rows of A.

    Args:
        A: The data, one observation in each row.
        k: How many components to find, or between 0 and 1 the share of the variance. By default, all.
        scale: Divide each column by its standard deviation.
        method: "exact" takes one pass, at a cost that grows with the square of the columns.
            "randomized" iterates. "auto" takes the cheaper.
        tol: The most that each residual norm may be, relative to its own singular value.
        column_weights: How much each column's variance counts, such as its cell's area: an array or its file.
        seed: The seed of the randomized method.
    """
    table = read(A)
    weights = None if column_weights is None else weights_of(column_weights, table)
    arguments = {
        "k": k,
        "scale": scale,
        "method": method,
        "tol": tol,
        "column_weights": weights,
        "seed": seed,
    }
    return Plan(principal.pca, principal.PCA, table, arguments, job)


@operation
def project(
    A: Data,
    k: int | None = None,
    eps: float | None = None,
    kind: Literal["gaussian", "sparse"] = "gaussian",
    *,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[projection.Projection]:
    """Project the rows of A at random to fewer dimensions, nearly keeping their distances.

    Args:
        A: The data, one point in each row.
        k: The number of dimensions.
        eps: In place of k: keep squared distances within 1 ± eps, by the Johnson-Lindenstrauss bound.
        kind: The law of the random matrix. "sparse" is much quicker on sparse data of very many columns.
        seed: The seed of the random matrix.
    """
    arguments = {"k": k, "eps": eps, "kind": kind, "seed": seed}
    return Plan(projection.project, projection.Projection, read(A), arguments, job)


@operation
def power_iteration(
    A: Data,
    k: int = 1,
    tol: float = 1e-8,
    max_iter: int = 1000,
    gram: bool = False,
    *,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[power.Eigenpairs]:
    """Find the eigenvalues of largest magnitude, and their vectors.

    Args:
        A: A square matrix, or with gram any matrix.
        k: How many to find.
        tol: The most that each residual norm may be, relative to its own eigenvalue.
        max_iter: The most iterations. A larger number carries a stored job on.
        gram: Find the eigenpairs of AᵀA.
        seed: The seed of the starting vectors.
    """
    arguments = {"k": k, "tol": tol, "max_iter": max_iter, "gram": gram, "seed": seed}
    return Plan(power.power_iteration, power.Eigenpairs, read(A), arguments, job)
