"""Times one Sparse layer, forward and backward on one CPU device, beside three other ways.

    python scripts/benchmarks/sparse.py [GRAPH ...] [--kernel xla] [--mesh FILE.mtx]

All sides take a batch-first input and cotangent, and give the output and the gradients of the
input, the weights and the bias. The peers are a gather with `segment_sum`,
`jax.experimental.sparse` and `torch.sparse`, each in several forms, and the fastest of all counts.
The results are checked against each other. The exit status is 1 if a speed-up is below the target.
"""

import argparse
import sys
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
import torch
from flax import nnx
from jax.experimental import sparse
from meshes import mesh
from timing import Step, jax_step, race, tune_allocator

import partition as pt

TARGET = 3.0
BATCH = 64


def pathways(genes: int = 20_000, count: int = 2_000) -> Any:
    """Pathways of log-normal sizes, about 80 on average, some of whose genes are in very many."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(count), np.ceil(rng.lognormal(3.9, 1, count)).astype(int))
    shares = rng.lognormal(0, 1, genes)
    columns = rng.choice(genes, len(rows), p=shares / shares.sum())
    return scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (count, genes))


def gathered(form: str, weights: Any, edges: Any, x: jax.Array) -> jax.Array:
    (source, target), kernel, bias = edges, weights["kernel"], weights["bias"]
    add = partial(jax.ops.segment_sum, num_segments=len(bias), indices_are_sorted=True)
    if form == "batch first":
        return (
            jax.vmap(lambda x: add(jnp.einsum("ec,ecf->ef", x[source], kernel), target))(x) + bias
        )
    x = x.transpose(1, 2, 0)[source]
    if form == "einsum":
        products = jnp.einsum("ecb,ecf->efb", x, kernel)
    else:
        terms = (x[:, c, None] * kernel[:, c, :, None] for c in range(x.shape[1]))
        products = sum(terms, next(terms))
    return add(products, target).transpose(2, 0, 1) + bias


def with_jax_sparse(form: type, weights: Any, index: Any, x: jax.Array) -> jax.Array:
    bias, rows = weights["bias"], x.reshape(len(x), -1)
    shape = bias.size, rows.shape[1]
    matrix = form(
        (weights["kernel"], *index), shape=shape, indices_sorted=True, unique_indices=True
    )
    return (matrix @ rows.T).T.reshape(len(x), *bias.shape) + bias


def torch_step(form: str, matrix: Any, bias: np.ndarray, x: np.ndarray, dy: np.ndarray) -> Step:
    def tensor(csr: Any) -> Any:
        index = np.int64 if form == "autograd" else np.int32  # its backward pass needs 64 bits
        parts = map(
            torch.from_numpy, (csr.indptr.astype(index), csr.indices.astype(index), csr.data)
        )
        return torch.sparse_csr_tensor(*parts, csr.shape)

    a, b = tensor(matrix), torch.from_numpy(bias.ravel()).requires_grad_(form == "autograd")
    rows, back = (torch.from_numpy(array.reshape(len(array), -1)) for array in (x, dy))
    if form == "autograd":
        leaves = [rows.requires_grad_(), a.requires_grad_(), b]

        def step() -> Any:
            y = torch.sparse.mm(a, rows.T.contiguous(), "sum").T + b
            dx, da, db = torch.autograd.grad(y, leaves, back)
            return y.detach(), dx, da.values(), db

        return step

    # The backward pass written out, with the pattern of the transpose made beforehand.
    numbered = scipy.sparse.csr_array(
        (np.arange(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )
    order, flipped = torch.from_numpy(numbered.T.tocsr().data), tensor(matrix.T.tocsr())

    def by_hand() -> Any:
        columns, cotangent = rows.T.contiguous(), back.T.contiguous()
        torch.index_select(a.values(), 0, order, out=flipped.values())
        da = torch.sparse.sampled_addmm(a, cotangent, columns.T, beta=0)
        y, dx = (a @ columns).T + b, (flipped @ cotangent).T
        return y.contiguous(), dx.contiguous(), da.values(), back.sum(0)

    return by_hand


def peers(edges: Any, weights: Any, x: np.ndarray, dy: np.ndarray) -> dict[str, Any]:
    kernel, bias = weights["kernel"], weights["bias"]
    # The same layer as a matrix of single numbers, which is all that the sparse libraries take.
    number, channel, feature = np.indices(kernel.shape).reshape(3, -1)
    rows = edges[1][number] * kernel.shape[2] + feature
    columns = edges[0][number] * kernel.shape[1] + channel
    order = np.lexsort((columns, rows))
    rows, columns = rows[order].astype(np.int32), columns[order].astype(np.int32)
    starts = np.searchsorted(rows, np.arange(bias.size + 1)).astype(np.int32)
    scalars = {"kernel": kernel.ravel()[order], "bias": bias}
    matrix = scipy.sparse.csr_array((scalars["kernel"], columns, starts), (bias.size, x[0].size))

    def from_scalars(result: Any) -> list[np.ndarray]:
        y, dx, values, dbias = map(np.asarray, result)
        dw = values[np.argsort(order)].reshape(kernel.shape)
        return [y.reshape(dy.shape), dx.reshape(x.shape), dw, dbias.reshape(bias.shape)]

    def from_jax(result: Any) -> list[Any]:
        return [result[0], result[2], result[1]["kernel"], result[1]["bias"]]

    found: dict[str, Any] = {}
    for form in ("batch first", "einsum", "multiply"):
        step = jax_step(partial(gathered, form), weights, edges, x, dy)
        found[f"segment_sum, {form}"] = step, from_jax
    indices = {sparse.BCOO: (np.stack([rows, columns], 1),), sparse.BCSR: (columns, starts)}
    for kind, index in indices.items():
        step = jax_step(partial(with_jax_sparse, kind), scalars, index, x, dy)
        found[f"JAX {kind.__name__}"] = step, lambda result: from_scalars(from_jax(result))
    for form in ("autograd", "by hand"):
        found[f"torch CSR, {form}"] = torch_step(form, matrix, bias, x, dy), from_scalars
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help="mesh, pathways")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--mesh", help="a Matrix Market file, in place of the random mesh")
    options = parser.parse_args()
    own = partial(scipy.io.mmread, options.mesh)
    graphs = {"mesh": (own if options.mesh else mesh, 8), "pathways": (pathways, 1)}
    if unknown := set(options.graphs) - set(graphs):
        parser.error(f"unknown graphs {sorted(unknown)}; choose from {list(graphs)}")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    ratios = []
    for name in options.graphs or graphs:
        make, features = graphs[name]
        matrix = make()
        shape = matrix.shape[1], features
        model = pt.sequential(shape, pt.Sparse(features, matrix, name="a"))
        net = pt.Network(pt.plan(model, 1, BATCH), rngs=nnx.Rngs(0), kernel=options.kernel)
        edges, rng = model.edges("a"), np.random.default_rng(0)
        x, dy = (rng.standard_normal((BATCH, *s), np.float32) for s in (shape, model.output_shape))
        ours, best, ranking = race(net, x, dy, peers(edges, net.get_weights()["a"], x, dy))
        ratios.append(best / ours)
        print(f"{name}: {matrix.shape}, {len(edges[0]):,} connections, {features} features")
        print(f"  {ours * 1e3:.1f} ms, the best peer {best * 1e3:.1f} ms: {ratios[-1]:.1f} times")
        for peer, taken in ranking.items():
            print(f"  {peer:<26}{taken * 1e3:>9.1f} ms", flush=True)
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    tune_allocator()
    main()
