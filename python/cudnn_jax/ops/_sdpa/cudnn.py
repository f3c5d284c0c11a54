"""Attention on cuDNN: the glue around its steps. The usual call needs none of it."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._primitive.halves import in_halves
from cudnn_jax._primitive.precision import allows_tensor_cores
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa import steps
from cudnn_jax.ops._sdpa.options import Options, hides, sum_to_shape, within

Implementation = Callable[[Arrays, Options, Request], Arrays]

_HEAD_DIM_MULTIPLE = 8
_MAX_BACKWARD_HEAD_DIM = 256
_TILE = 128
# cuDNN checks none of these limits, and is silently wrong beyond them.
_GRID_LIMIT = 65535
_INDEX_LIMIT = 2**31
_SUMMED_BIAS_LIMIT = 2**29


def _in_parts(implementation: Implementation) -> Implementation:
    """Splits a call that overflows CUDA's grid, or the backward pass's 32-bit indices."""

    @functools.wraps(implementation)
    def run(arrays: Arrays, options: Options, request: Request) -> Arrays:
        batch, queries, heads, head_dim = arrays["query"].shape
        width = _round_up(max(head_dim, arrays["value"].shape[3]), _TILE // 2)
        elements = batch * _round_up(queries, _TILE) * heads * width
        overflows = "d_out" in arrays and elements >= _INDEX_LIMIT
        for dim, size in (("b", batch), ("n", heads)):
            if size > _GRID_LIMIT or (overflows and size > 1):
                return in_halves(dim, lambda half: run(half, options, request), arrays, request)
        if overflows:
            raise Unsupported("one head has 2**31 elements or more; split the queries")
        return implementation(arrays, options, request)

    return run


@_in_parts
def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    _check(arrays, options)
    call = _Prepared(arrays, options)
    with_stats = "lse" in request.wanted
    results = request.launch(steps.forward(call.problem, with_stats=with_stats), call.buffers)
    outputs = {"out": _keep(call.real_queries, _crop(results["o"], call.out_shape))}
    if with_stats:
        outputs["lse"] = _keep(call.real_queries, results["stats"].swapaxes(1, 2), -jnp.inf)[..., 0]
    return outputs


@_in_parts
def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    _check(arrays, options)
    with_bias = "d_bias" in request.wanted
    _check_backward(arrays, with_bias)
    call = _Prepared(arrays, options, is_backward=True, with_bias_gradient=with_bias)
    step = steps.backward(
        call.problem, with_bias_gradient=with_bias, reproducible=request.reproducible
    )

    lse = arrays["lse"][..., None]
    counts = call.real_queries
    if "bias" in call.buffers:
        counts = _keep(counts, lse != -jnp.inf, False)
    # A log-sum-exp of +inf gives a row weights of 0, where its true -inf would give NaN.
    stats = _keep(counts, lse, jnp.inf).swapaxes(1, 2)
    buffers = call.buffers | {"stats": stats}

    def launch(out: jax.Array, d_out: jax.Array, **others: jax.Array) -> Arrays:
        out, d_out = (_pad(_keep(counts, x), call.problem.out_shape) for x in (out, d_out))
        return request.launch(step, buffers | {"o": out, "do": d_out} | others)

    results = launch(arrays["out"], arrays["d_out"])
    if "d_lse" in arrays:
        out, d_out, unit = _lse_as_output(
            _keep(counts, arrays["d_lse"][..., None]), arrays["out"].dtype
        )
        extra = launch(out, d_out, v=jnp.zeros_like(buffers["v"]))
        results = {
            name: x if name == "dv" else (x + unit * extra[name]).astype(x.dtype)
            for name, x in results.items()
        }

    gradients = {
        "d_query": _keep(call.real_queries, _crop(results["dq"], arrays["query"].shape)),
        "d_key": _keep(call.real_keys, _crop(results["dk"], arrays["key"].shape)),
        "d_value": _keep(call.real_keys, _crop(results["dv"], arrays["value"].shape)),
    }
    if with_bias:
        bias = arrays["bias"]
        d_logits = results["dbias"][:, :, : lse.shape[1], : arrays["key"].shape[1]]
        gradients["d_bias"] = sum_to_shape(d_logits.astype(jnp.float32), bias.shape).astype(
            bias.dtype
        )
    return gradients


def _lse_as_output(d_lse: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An output and a cotangent that give the log-sum-exp's gradient, and that gradient's unit.

    cuDNN has no input for that cotangent, but it computes d_logits = P (dO V' - dO.O). With V = 0
    and dO.O = -d_lse this is P d_lse, as wanted. The unit keeps a scaled loss within float16.
    """
    largest = jnp.abs(d_lse).max(where=jnp.isfinite(d_lse), initial=0)
    unit = jnp.maximum(1, largest / (float(jnp.finfo(dtype).max) / 4))
    return (-d_lse / unit).astype(dtype), jnp.ones_like(d_lse, dtype), unit


def _check(arrays: Arrays, options: Options) -> None:
    dtype = arrays["query"].dtype.name
    if dtype not in ("bfloat16", "float16", "float32"):
        raise Unsupported(f"it has no {dtype} kernel; use bfloat16 or float16")
    if not allows_tensor_cores(options.precision, dtype):
        raise Unsupported(
            f"its {dtype} kernel uses tensor cores, which precision={options.precision} forbids"
        )
    if options.scale <= 0:
        raise Unsupported("scale must be positive; multiply the query by it instead")
    if min(options.keys_before or 0, options.keys_after or 0) < 0:
        raise Unsupported("local_window_size must not be negative; pass a mask instead")


def _check_backward(arrays: Arrays, with_bias_gradient: bool) -> None:
    if arrays["query"].dtype == jnp.float32:
        raise Unsupported("it has no float32 backward pass; use bfloat16 or float16")
    if (size := max(arrays["key"].shape[3], arrays["value"].shape[3])) > _MAX_BACKWARD_HEAD_DIM:
        raise Unsupported(
            f"its backward pass takes a head size of at most {_MAX_BACKWARD_HEAD_DIM}, "
            f"not {size}; use more heads of a smaller size"
        )
    if with_bias_gradient and arrays["query"].shape[1] * arrays["key"].shape[1] >= _INDEX_LIMIT:
        raise Unsupported(
            "it has no bias gradient for 2**31 logits a head; use jax.lax.stop_gradient(bias)"
        )


class _Prepared:
    """The inputs as cuDNN needs them: padded, masked by a bias, and clean past their lengths."""

    def __init__(
        self,
        arrays: Arrays,
        options: Options,
        *,
        is_backward: bool = False,
        with_bias_gradient: bool = False,
    ) -> None:
        query, key, value = arrays["query"], arrays["key"], arrays["value"]
        batch, queries, _, _ = query.shape
        keys = key.shape[1]
        self.out_shape = (*query.shape[:3], value.shape[3])
        bias = _single_bias(arrays, with_bias_gradient)
        padded_keys = max(keys, 2) if is_backward else keys

        query_lengths, key_lengths = _lengths(arrays, options)
        self.real_queries = _real_rows(query_lengths, queries)
        self.real_keys = _real_rows(key_lengths, keys)
        # A weight of 0 does not stop a NaN, so whatever is multiplied by weights must be clean.
        value = _keep(self.real_keys, value)
        if is_backward:
            query, key = _keep(self.real_queries, query), _keep(self.real_keys, key)
        self.buffers = {
            "q": _pad_rows(query, queries),
            "k": _pad_rows(key, padded_keys),
            "v": _pad_rows(value, padded_keys),
        }
        problem = steps.Problem(
            query.dtype.name,
            query_shape=self.buffers["q"].shape,
            key_shape=self.buffers["k"].shape,
            value_shape=self.buffers["v"].shape,
            scale=options.scale,
            keys_before=options.keys_before,
            keys_after=options.keys_after,
        )
        if bias is not None:
            bias = self.buffers["bias"] = _pad(bias, (*bias.shape[:3], padded_keys))
            problem = dataclasses.replace(
                problem, bias_shape=bias.shape, bias_dtype=bias.dtype.name
            )

        if isinstance(query_lengths, int) and isinstance(key_lengths, int):
            # Without lengths, the backward pass weighs the rest of a last tile by exp(0 - lse),
            # which overflows when logits are near -100.
            has_ragged_tiles = is_backward and (queries % _TILE or keys % _TILE)
            if has_ragged_tiles or (options.keys_before is not None and queries > keys):
                problem = dataclasses.replace(problem, fixed_lengths=(query_lengths, key_lengths))
        else:
            problem = dataclasses.replace(problem, has_length_operands=True)
            for name, lengths in (("seq_len_q", query_lengths), ("seq_len_kv", key_lengths)):
                # A length of 0 leaves results unwritten. The row that this adds is discarded.
                at_least_one = jnp.broadcast_to(jnp.maximum(lengths, 1), batch)
                self.buffers[name] = at_least_one.astype(jnp.int32).reshape(batch, 1, 1, 1)
        self.problem = problem


def _lengths(arrays: Arrays, options: Options) -> tuple[jax.Array | int, jax.Array | int]:
    """Lengths inside the arrays. Queries that can reach no key count as padding."""
    queries, keys = arrays["query"].shape[1], arrays["key"].shape[1]
    reach = queries if options.keys_before is None else options.keys_before
    query_lengths: jax.Array | int = min(queries, keys + reach)
    if "query_lengths" in arrays:
        query_lengths = jnp.clip(arrays["query_lengths"], 0, query_lengths)
    if "key_lengths" not in arrays:
        return query_lengths, keys
    key_lengths = jnp.clip(arrays["key_lengths"], 0, keys)
    reachable = jnp.where(key_lengths > 0, key_lengths + reach, 0)
    return jnp.minimum(query_lengths, reachable), key_lengths


def _real_rows(lengths: jax.Array | int, size: int) -> jax.Array | None:
    if isinstance(lengths, int) and lengths == size:
        return None
    return within(jnp.atleast_1d(lengths), size)


def _single_bias(arrays: Arrays, with_gradient: bool) -> jax.Array | None:
    """The bias and the mask in one array, since cuDNN takes no mask."""
    if "bias" not in arrays and "mask" not in arrays:
        return None
    dtype = arrays["query"].dtype
    bias = arrays.get("bias", jnp.zeros((1, 1, 1, 1), dtype))
    visible = arrays.get("mask", True) & ~hides(bias)
    bias = jnp.where(visible, bias if bias.dtype == dtype else bias.astype(jnp.float32), -jnp.inf)
    (batch, queries, heads, _), keys = arrays["query"].shape, arrays["key"].shape[1]
    # cuDNN sums a bias's gradient over batch and heads only, and only if it is not huge.
    shape = (*bias.shape[:2], queries if with_gradient else bias.shape[2], keys)
    if with_gradient and math.prod(shape) > _SUMMED_BIAS_LIMIT:
        shape = (batch, heads, queries, keys)
    return jnp.broadcast_to(bias, shape)


def _keep(rows: jax.Array | None, x: jax.Array, otherwise: float = 0) -> jax.Array:
    return x if rows is None else jnp.where(rows, x, otherwise)


def _pad_rows(x: jax.Array, length: int) -> jax.Array:
    batch, _, heads, head_dim = x.shape
    return _pad(x, (batch, length, heads, _round_up(head_dim, _HEAD_DIM_MULTIPLE)))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pad(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.shape == shape:
        return x
    return jnp.pad(x, [(0, full - size) for size, full in zip(x.shape, shape, strict=True)])


def _crop(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x[tuple(map(slice, shape))]
