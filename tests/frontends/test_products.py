"""NumPy's ways of writing a matrix product all become one."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_same, check_close, widened

import fusec

SIZES = {"b": 3, "h": 2, "i": 9, "j": 11, "k": 10, "l": 4, "u": 1, "z": 0}


def operands_of(subscripts, normal):
    terms = subscripts.partition("->")[0].replace("...", "bh").split(",")
    return [normal(*map(SIZES.get, term)) for term in terms]


@pytest.mark.parametrize(
    ("subscripts", "products"),
    [
        *(("ij,jk", 1), ("ij,kj->ki", 1), ("ji,j->i", 1), ("j,jk->k", 1), ("...ij,...jk", 1)),
        *(("bihj,bkhj->bhik", 1), ("bij,jhk->bhik", 1), ("bihj,hjk->bik", 1), ("ij,jkl->i", 1)),
        *(("ij,jk,kl->li", 2), ("iuj,ujk->kui", 1), ("iz,zk", 1), ("zj,jk", 1), ("iij,jk", 1)),
        *(("ij,ij->i", 0), ("i,k->ik", 0), ("j,j", 0), ("iu,uk", 0), ("ij,k->k", 0)),
    ],
)
def test_einsum(normal, subscripts, products):
    operands, jitted = operands_of(subscripts, normal), fusec.jit(np.einsum)
    assert_close(jitted(subscripts, *operands), np.einsum(subscripts, *map(widened, operands)))
    assert jitted.ir(subscripts, *operands).count("graph.matmul") == products


def test_einsum_stretches_a_summed_axis(normal):
    a, b = normal(5, 1, 6), normal(7, 6, 4)
    assert_close(fusec.jit(np.einsum)("ijk,jkl", a, b), np.einsum("ijk,jkl", widened(a), b))


def largest_tensor(jitted, *arguments):
    return max(each.bytes_after for each in jitted.explain(*arguments).kernels)


@pytest.mark.parametrize(
    "chain",
    [lambda *xs: np.einsum("ij,jk,kl->il", *xs), lambda *xs: np.linalg.multi_dot(xs)],
    ids=["einsum", "multi_dot"],
)
def test_the_order_of_a_chain_follows_its_sizes(normal, chain):
    jitted = fusec.jit(chain, strict=True)
    for sizes in ((3000, 130, 3100, 140), (150, 3200, 160, 3300)):
        matrices = [normal(*shape) for shape in itertools.pairwise(sizes)]
        assert_close(jitted(*matrices), np.linalg.multi_dot([*map(widened, matrices)]), 1e-5)
        # The other order would make a matrix with both long sides.
        assert largest_tensor(jitted, *matrices) < 3000 * 3000


@pytest.mark.parametrize("count", [3, 5, 9])
def test_chains_between_vectors(normal, count):
    sizes = [3, 7, 2, 6, 4, 5, 2, 3][: count - 1]
    arrays = [
        normal(3),
        *(normal(*shape) for shape in itertools.pairwise(sizes)),
        normal(sizes[-1]),
    ]
    check_close(lambda *xs: np.linalg.multi_dot(xs), *arrays, tolerance=1e-4)


def test_einsum_with_lists_of_labels(normal):
    def f(a, b):
        return np.einsum(a, [0, 1], b, [1, 2], [2, 0]), np.einsum(a, [..., 1], b, [1, 0])

    check_close(f, normal(3, 4), normal(4, 5))


def test_einsum_of_integers_wraps():
    a = np.arange(-60, 60, dtype=np.int8).reshape(10, 12)
    assert_same(fusec.jit(np.einsum)("ij,kj", a, a), np.einsum("ij,kj", a, a))


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: np.dot(a, b),
        lambda a, b: np.inner(a, b.T),
        lambda a, b: np.tensordot(a, b, 1),
        lambda a, b: np.tensordot(a, a, ([0, 1], [0, 1])),
        lambda a, b: np.dot(b.T, a.swapaxes(1, 2)),
        lambda a, b: np.einsum("bij,jk->bik", a, b),
    ],
)
def test_one_product_serves_every_batch(target, normal, product):
    jitted, b = fusec.jit(product), normal(12, 10)
    for a in (normal(20, 3, 12), normal(23, 3, 12)):
        assert_close(jitted(a, b), product(widened(a), widened(b)))
    assert len(jitted._variants) == 1
    assert jitted.ir(a, b).count("graph.matmul") == 1
