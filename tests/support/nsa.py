"""Inputs for native sparse attention, and its masks written out token by token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import machine
from tests.support.compare import assert_as_good_as, assert_same, normal
from tests.support.own_kernels import with_gradients
from tests.support.sequences import sequences
from tests.support.transforms import TransformSuite


def make_inputs(
    batch, length, keys, heads, key_heads, width, value_width, dtype="bfloat16", seed=0
):
    return {
        "query": normal([seed, 0], (batch, length, heads, width), dtype),
        "key": normal([seed, 1], (batch, keys, key_heads, width), dtype),
        "value": normal([seed, 2], (batch, keys, key_heads, value_width), dtype),
    }


def queries(inputs, segment_ids=None, query_offset=0, **_):
    """Of each real query: its row and token, its position, and its sequence's start and end."""
    batch, length = inputs["query"].shape[:2]
    if segment_ids is None:
        for row, offset in enumerate(np.broadcast_to(query_offset, batch)):
            yield from ((row, t, int(offset) + t, 0, 2**40) for t in range(length))
        return
    for row, first, size in sequences(segment_ids):
        yield from ((row, first + t, t, first, first + size) for t in range(size))


def mask(inputs, sees, **placing):
    """`sees(row, token, position, start, end, keys)` broadcasts to `[K, S]`."""
    (batch, length), (_, keys, key_heads, _) = inputs["query"].shape[:2], inputs["key"].shape
    found = np.zeros((batch, length, key_heads, keys), bool)
    for query in queries(inputs, **placing):
        found[query[:2]] = sees(*query, np.arange(keys))
    return found


def dense(inputs, mask, scale=None):
    """In the inputs' dtype."""
    query, group = inputs["query"], inputs["query"].shape[2] // inputs["key"].shape[2]
    key, value = (jnp.repeat(inputs[name], group, 2) for name in ("key", "value"))
    mask = np.repeat(mask, group, 2)
    logits = jnp.einsum("btnd,bsnd->btns", query, key, precision="highest")
    logits = jnp.where(mask, logits * (scale or query.shape[3] ** -0.5), -1e4)
    weights = jnp.where(mask, jax.nn.softmax(logits), 0)
    return {
        "out": jnp.einsum("btns,bsnv->btnv", weights, value, precision="highest"),
        "lse": jnp.where(mask.any(3), jax.nn.logsumexp(logits, 3), 0),
    }


def assert_attends(attend, inputs, mask, implementations, spoils=True, **options):
    """If it `spoils`, NaN fills padding, and the keys that nobody sees."""

    def run(inputs, implementation):
        out, lse = attend(**inputs, **options, return_residual=True, implementation=implementation)
        sees = np.repeat(mask.any(3), lse.shape[2] // mask.shape[2], 2)
        return {"out": out, "lse": jnp.where(sees | (lse != -jnp.inf), lse, 0)}

    dtype = inputs["query"].dtype
    narrow = "float16" if dtype == "float32" else dtype  # TF32 has its precision.
    reference = functools.partial(dense, mask=mask, scale=options.get("scale"))
    exact, plain = (
        with_gradients(reference, {name: x.astype(each) for name, x in inputs.items()})
        for each in ("float32", narrow)
    )
    if spoils:
        is_real = {name: mask.any(1).swapaxes(1, 2)[..., None] for name in ("key", "value")}
        is_real["query"] = (options.get("segment_ids", np.zeros((1, 1))) != -1)[..., None, None]
        inputs = {name: jnp.where(is_real[name], x, jnp.nan) for name, x in inputs.items()}
    machine.fill_free_memory_with_nan()
    for implementation in implementations:
        actual = with_gradients(functools.partial(run, implementation=implementation), inputs)
        for found, rough, right in zip(actual, plain, exact, strict=True):
            for name in right:
                assert_as_good_as(found[name], rough[name], right[name], f"{implementation} {name}")


class AttentionSuite(TransformSuite):
    """A subclass gives the public `functions`, the number of `keys`, and `options(inputs)`."""

    implementation = "triton"

    def inputs(self, seed):
        return make_inputs(2, 4, self.keys, 4, 2, 8, 8, seed=seed)

    def forward(self, inputs, implementation, **more):
        options = self.options(inputs) | more
        return self.functions[0](**inputs, **options, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        out, lse = self.forward(inputs, implementation, return_residual=True)
        options = self.options(inputs) | {"implementation": implementation}
        gradients = self.functions[1](d_out, out, lse, **inputs, **options)
        return {name: getattr(gradients, name) for name in inputs}

    def test_backward_function_takes_the_cotangent_of_the_lse(self):
        inputs = self.inputs(0)
        (out, lse), pull_back = jax.vjp(
            lambda x: self.forward(x, "xla", return_residual=True), inputs
        )
        d_lse = normal(3, lse.shape, "float32")
        options = self.options(inputs) | {"implementation": self.implementation, "d_saved": d_lse}
        gradients = self.functions[1](out, out, lse, **inputs, **options)
        assert_same({name: getattr(gradients, name) for name in inputs}, *pull_back((out, d_lse)))
