"""Over 2**31 elements."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import nsa
from tests.support.large import assert_last_pair_is_as_alone

pytestmark = pytest.mark.large
BLOCKS = np.random.default_rng(0).integers(-1, 4, (2, 64, 4, 2), np.int32)


def select(query, key, value):
    blocks = jnp.tile(BLOCKS[:, :, : key.shape[2]], (len(query) // 2, 1, 1, 1))
    options = {"block_size": 128, "is_causal": False, "implementation": "triton"}
    return nsa.selection_attention_forward_jax(query, key, value, blocks, **options)


def score(query, key):
    options = {
        "k": 5,
        "ratio": 4,
        "block_size": 8,
        "return_values": True,
        "implementation": "triton",
    }
    found = nsa.top_k_reduction_forward_jax(query, key, jnp.zeros(query.shape[:3]), **options)
    return (
        jnp.where(jnp.isfinite(found.values), found.values, 0)
        + query[:, :, :4, :5]
        + key[:, :1, :, :5]
    )


def compress(implementation):
    return functools.partial(
        nsa.compression_attention_forward_jax, ratio=4, implementation=implementation
    )


@pytest.mark.parametrize(
    ("function", "shapes", "pairs"),
    [
        (select, [(64, 64, 128), (64, 4, 128), (64, 4, 128)], 2100),
        (select, [(64, 4, 128), (8192, 4, 128), (8192, 4, 16)], 260),
        (score, [(64, 64, 128), (16, 4, 128)], 2100),
        (compress("triton"), [(64, 64, 128), (16, 4, 128), (16, 4, 16)], 2100),
        (compress("cudnn"), [(512, 32, 128), (128, 4, 128), (128, 4, 64)], 520),
    ],
    ids=["selection", "keys", "top_k", "compression", "cudnn"],
)
def test_beyond_32_bit_offsets(function, shapes, pairs):
    assert_last_pair_is_as_alone(function, shapes, pairs)
