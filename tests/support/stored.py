"""The functions from which `tests/data/program_format_*.bin` were exported."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cudnn_jax
from cudnn_jax import ops

INPUTS = list(np.random.default_rng(0).standard_normal((3, 2, 72, 2, 16)).astype(jnp.bfloat16))
REPORTS = {"CacheInfo", "Choice", "Explanation", "Finding"}


def attention(q, k, v, **options):
    out, pull_back = jax.vjp(functools.partial(ops.sdpa_forward_jax, **options), q, k, v)
    return out, pull_back(v)


def packed_attention(q, k, v):
    ids = np.arange(72, dtype=np.int32) // 30
    return attention(q, k, v, query_segment_ids=ids, max_segments=3, is_causal=True, softcap=5.0)


def fusion(q, k, v):
    a, b = q.reshape(144, 32), k.reshape(32, 144)
    return ops.matmul_forward_jax(a, b, activation="gelu", return_amax=True)


def block(q, k, v, kernels=("cudnn", "triton")):
    """With a cuDNN engine and a kernel, both chosen by a timing."""
    a, b = q.reshape(144, 32), k.reshape(32, 144)
    product = ops.matmul_forward_jax(a, b, activation="gelu", implementation=kernels[0])
    return ops.rms_norm_forward_jax(product, pre_add=product, implementation=kernels[1])


def export(function):
    checks = cudnn_jax.export_checks()
    exported = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    return exported(*INPUTS).serialize()
