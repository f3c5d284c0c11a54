"""The delta rule in plain JAX, a chunk at a time.

With the state `X` before a chunk, and `D[i, j]` the decay from token j to token i:

    errors  = (I + ((K * D) K^T below the diagonal) diag(beta))^-1 (V - (K * D from X) X^T)
    out     = (Q * D from X) X^T + ((Q * D) K^T on and below the diagonal) (beta * errors)
    X after = X * D across the chunk + (beta * errors)^T (K * D to its end)
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax.ops._arrays import pick
from cudnn_jax.ops._delta_rule.spans import CHUNK, FORGETS, Spans

NORM_EPSILON = 1e-6
SMALLEST_DECAY = 1e-10
"""Of those that are given as they are, and not as logarithms."""
BETA_RANGES = {"sigmoid": 1.0, "twice_sigmoid": 2.0}
GATE_ACTIVATIONS = ("softplus", "sigmoid", "log")
TOKENS = ("query", "key", "value", "gate", "beta")
NORMALIZED = ("query", "key")
_NO_TRACE = -1e3
"""A logarithm whose exponential is 0, and that unlike -inf can be multiplied by 0."""


class Options(NamedTuple):
    scale: float
    normalizes: bool
    gate_activation: str | None
    gate_lower_bound: float
    beta_activation: str | None
    precision: Frozen
    padding_id: int = -1
    states: int = 1
    """In each row."""
    returns_state: bool = False


def spans(arrays: Arrays, options: Options) -> Spans:
    is_packed = "segment_ids" in arrays
    ids = arrays.get("segment_ids", jnp.zeros(arrays["key"].shape[:2], jnp.int32))
    return Spans(ids, ids == (options.padding_id if is_packed else -1), options.states, is_packed)


def value_like(arrays: Arrays) -> jax.Array:
    return arrays["value" if "value" in arrays else "d_out"]


def state_type(arrays: Arrays, options: Options) -> jax.ShapeDtypeStruct:
    (batch, _, heads), count = arrays["beta"].shape, [options.states] * ("segment_ids" in arrays)
    shape = batch, *count, heads, value_like(arrays).shape[3], arrays["key"].shape[3]
    given = arrays.get("initial_state")
    return jax.ShapeDtypeStruct(shape, wide_dtype(arrays["key"]) if given is None else given.dtype)


def forward(arrays: Arrays, options: Options) -> Arrays:
    """With no query it gives only the state."""
    layout, kind = spans(arrays, options), state_type(arrays, options)
    parameters = {name: arrays[name] for name in ("a_log", "dt_bias") if name in arrays}
    chunks = {name: layout.to_chunks(arrays[name]) for name in TOKENS if name in arrays}
    begins = layout.chunk_starts == pick(layout.starts, layout.owners)
    ends = (layout.remaining > 0) & (layout.remaining <= CHUNK)
    chunks |= {
        "is_live": layout.to_chunks(~layout.is_padding),
        "forgets": layout.to_chunks(layout.marks == FORGETS),
        "begins": begins,
        "initial_slot": pick(layout.initial_slots, layout.owners),
        "final_slot": jnp.where(ends, pick(layout.final_slots, layout.owners), -1),
    }

    def row(chunks: Arrays, initial: jax.Array) -> tuple[jax.Array, Any]:
        @jax.checkpoint
        def step(carry: Any, chunk: Arrays) -> Any:
            state, final = carry
            entering = pick(initial[None], chunk["initial_slot"][None])[0]
            state = jnp.where(chunk["begins"], entering, state)
            state, out = _chunk(state, _activated(chunk | parameters, options), options)
            if options.returns_state and options.states:
                slot = final.at[chunk["final_slot"]]
                final = slot.set(state, mode="drop", wrap_negative_indices=False)
            return (state, final), out

        start = jnp.zeros(initial.shape[1:], initial.dtype), initial
        carry = vary_together([*start, *arrays.values()])[:2]
        (_, final), out = jax.lax.scan(step, tuple(carry), chunks)
        return final, out

    initial = arrays.get("initial_state", jnp.zeros(kind.shape)).astype(wide_dtype(arrays["key"]))
    final, out = jax.vmap(row)(chunks, initial if layout.is_packed else initial[:, None])
    results = {} if out is None else {"out": layout.to_tokens(out).astype(arrays["value"].dtype)}
    if options.returns_state:
        results["final_state"] = final.reshape(kind.shape).astype(kind.dtype)
    return results


def update(arrays: Arrays, options: Options) -> Arrays:
    states, rows = arrays["state"], arrays["key"].shape[0]
    slots = arrays.get("state_indices", jnp.arange(rows))
    is_live = (slots >= 0) & (slots < states.shape[0])
    x = _activated(arrays | {"is_live": is_live, "forgets": jnp.zeros(rows, bool)}, options)
    state = pick(states[None], slots[None])[0].astype(x["key"].dtype)
    state *= jnp.exp(x["gate"])[:, :, None]
    error = x["value"] - (state * x["key"][:, :, None]).sum(-1)
    state += (x["beta"] * error)[..., None] * x["key"][:, :, None]
    return {
        "out": (state * x["query"][:, :, None]).sum(-1).astype(arrays["value"].dtype),
        "new_state": states.at[slots].set(
            state.astype(states.dtype), mode="drop", wrap_negative_indices=False
        ),
    }


def normalized(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + NORM_EPSILON)


def _activated(arrays: Arrays, options: Options) -> Arrays:
    """What the recurrence sees, each as `[tokens, heads, channels or 1]`."""
    dtype, heads = wide_dtype(arrays["key"]), arrays["beta"].shape[1]
    is_live = arrays["is_live"][:, None, None]

    def lifted(x: jax.Array) -> jax.Array:
        x = jnp.atleast_3d(x).astype(dtype)
        return x if x.shape[1] == heads else x.repeat(heads // x.shape[1], 1)

    x = {name: jnp.where(is_live, lifted(arrays[name]), 0) for name in TOKENS if name in arrays}
    x |= {name: normalized(x[name]) for name in NORMALIZED if name in x and options.normalizes}
    if "query" in x:
        x["query"] *= options.scale
    if options.beta_activation:
        x["beta"] = BETA_RANGES[options.beta_activation] * jax.nn.sigmoid(x["beta"])

    rate = jnp.exp(lifted(arrays["a_log"][None])) if "a_log" in arrays else 1
    gate = x["gate"] + lifted(arrays["dt_bias"][None]) if "dt_bias" in arrays else x["gate"]
    if options.gate_activation == "softplus":
        gate = -rate * jax.nn.softplus(gate)
    elif options.gate_activation == "sigmoid":
        gate = options.gate_lower_bound * jax.nn.sigmoid(rate * gate)
    elif options.gate_activation == "log":
        gate = jnp.log(jnp.where(gate < SMALLEST_DECAY, SMALLEST_DECAY, gate))
    gate = jnp.where(arrays["forgets"][:, None, None] | (gate < _NO_TRACE), _NO_TRACE, gate)
    return x | {"gate": jnp.where(is_live, gate, 0)}


def _chunk(state: jax.Array, x: Arrays, options: Options) -> tuple[jax.Array, jax.Array | None]:
    einsum = functools.partial(jnp.einsum, precision=options.precision)
    sums, meets = halvings()
    logarithms = jnp.einsum(
        "lit,tnk->link", sums.astype(state.dtype), x["gate"], precision="highest"
    )
    *_, from_start, to_end = decays = jnp.exp(logarithms)
    key, beta = x["key"], x["beta"]

    def below_diagonal(rows: jax.Array) -> jax.Array:
        products = einsum("link,ljnk->lnij", rows[None] * decays[:-2], key[None] * decays[:-2])
        return jnp.where(meets[:, None], products, 0).sum(0)

    inverse = _inverse(below_diagonal(key) * beta.transpose(1, 2, 0), meets[:, None])
    missed = x["value"] - einsum("ink,nvk->inv", key * from_start, state)
    written = beta * einsum("nij,jnv->inv", inverse, missed)
    after = state * from_start[-1][:, None] + einsum("inv,ink->nvk", written, key * to_end)
    if (query := x.get("query")) is None:
        return after, None
    out = einsum("ink,nvk->inv", query * from_start, state)
    out += einsum("nij,jnv->inv", below_diagonal(query), written)
    return after, out + (query * key).sum(-1, keepdims=True) * written


def _inverse(triangle: jax.Array, meets: np.ndarray) -> jax.Array:
    """Of the identity plus `triangle`, from the inverses of ever larger blocks on the diagonal.

    XLA would gather the operands of `triangular_solve`, where they are sharded.
    """
    matmul = functools.partial(jnp.matmul, precision="highest")

    def double(inverse: jax.Array, corners: Any) -> tuple[jax.Array, None]:
        return jnp.where(corners, -matmul(matmul(inverse, triangle), inverse), inverse), None

    pairs = jnp.where(meets[0], -triangle, jnp.eye(CHUNK, dtype=triangle.dtype)[None])
    return jax.lax.scan(double, pairs, meets[1:])[0]


def halvings() -> tuple[np.ndarray, np.ndarray]:
    """Which gates each token sums at each level, and which pairs of tokens meet there.

    A pair meets in the smallest aligned block that holds both, and the decay between them is the
    product of theirs to its middle. Neither factor is above 1, so no gate makes one overflow.
    Two more sums run from the chunk's start, and to its end.
    """
    halves = 1 << np.arange(CHUNK.bit_length() - 1)[:, None, None]
    i, j = np.indices((CHUNK, CHUNK), sparse=True)
    to_middle = (i // halves == j // halves) & np.where(i & halves, j <= i, j > i)
    return np.concatenate([to_middle, [j <= i, j > i]]), ((i ^ j) // halves == 1) & (j < i)
