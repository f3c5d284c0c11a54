"""Over 2**31 elements."""

import functools

import jax.numpy as jnp
import pytest

from cudnn_jax.ops import dsa
from tests.support.large import assert_last_pair_is_as_alone
from tests.support.sequences import lists

pytestmark = pytest.mark.large
INDICES = lists(2, 32, 64, 64).astype("int32")


def listing(function, **options):
    def run(*inputs):
        indices = jnp.tile(INDICES, (len(inputs[0]) // 2, 1, 1))
        return function(*inputs, indices, **options, implementation="triton")

    return run


def top_k(x):
    return dsa.top_k_forward_jax(x, 64, return_values=True, implementation="triton").values


def compress(x):
    return dsa.compressor_forward_jax(x, -x, jnp.zeros((4, 1024)), implementation="triton")


index = functools.partial(dsa.indexer_forward_jax, query_offset=2**20, implementation="triton")


@pytest.mark.parametrize(
    ("function", "shapes", "pairs"),
    [
        (top_k, [(16, 32768)], 2100),
        (compress, [(512, 1024)], 2100),
        (index, [(512, 2, 16), (1024, 16), (512, 2)], 2100),
        (listing(index), [(32, 64, 128), (64, 128), (32, 64)], 4200),
        (listing(dsa.sparse_attention_forward_jax), [(32, 64, 512), (64, 512)], 1050),
    ],
    ids=["top_k", "compressor", "indexer", "listed", "attention"],
)
def test_beyond_32_bit_offsets(function, shapes, pairs):
    assert_last_pair_is_as_alone(function, shapes, pairs)
