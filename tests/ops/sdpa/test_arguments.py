"""A wrong argument is an error while tracing, which names it and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops


def array(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


GOOD = {"query": array(2, 8, 4, 16), "key": array(2, 9, 2, 16), "value": array(2, 9, 2, 24)}
SAVED = {
    "d_out": array(2, 8, 4, 24),
    "out": array(2, 8, 4, 24),
    "saved": array(2, 8, 4, dtype="float32"),
}

WRONG = [
    ("query", array(8, 16), ValueError, "[batch, length, heads, head_dim]"),
    ("query", array(2, 8, 4, 16, dtype="int32"), TypeError, "bfloat16"),
    ("query", None, TypeError, "an array"),
    ("key", array(2, 9, 2, 16, dtype="float16"), TypeError, "dtype of query, bfloat16"),
    ("key", array(3, 9, 2, 16), ValueError, "(2, 8, 4, 16)"),
    ("key", array(2, 9, 2, 8), ValueError, "head_dim"),
    ("key", array(9, 2, 16), ValueError, "rank"),
    ("value", array(2, 7, 2, 16), ValueError, "(2, 9, 2, 16)"),
    ("value", "text", TypeError, "an array"),
    ("bias", array(2, 4, 9, 8), ValueError, "(2, 4, 8, 9)"),
    ("bias", array(1, 2, 4, 8, 9), ValueError, "broadcast"),
    ("bias", array(8, 9, dtype=bool), TypeError, "mask="),
    ("mask", array(8, 9, dtype="float32"), TypeError, "boolean"),
    ("mask", array(2, 8, 9, dtype=bool), ValueError, "[batch, heads, queries, keys]"),
    ("scale", "0.5", TypeError, "a number"),
    ("scale", np.ones(4), TypeError, "a number"),
    ("scale", 1j, TypeError, "a number"),
    ("scale", float("nan"), ValueError, "finite"),
    ("is_causal", "no", TypeError, "bool"),
    ("query_seq_lengths", np.ones(3, "int32"), ValueError, "(2,)"),
    ("key_value_seq_lengths", np.ones(2), TypeError, "integers"),
    ("local_window_size", (1, 2, 3), TypeError, "pair of ints"),
    ("local_window_size", 2.5, TypeError, "pair of ints"),
    ("precision", "best", ValueError, "jax.lax.Precision"),
    ("implementation", "flash", ValueError, "'cudnn'"),
]
WRONG_FORWARD = [
    ("return_residual", 1, TypeError, "bool"),
    ("checkpoint_name", None, TypeError, "a string"),
]
WRONG_BACKWARD = [
    ("d_out", array(2, 8, 4, 16), ValueError, "(2, 8, 4, 24)"),
    ("out", array(2, 8, 4, 24, dtype="float32"), TypeError, "bfloat16"),
    ("saved", array(2, 4, 8, dtype="float32"), ValueError, "(2, 8, 4)"),
    ("d_saved", array(2, 8, 4), TypeError, "float32"),
]


def assert_refused(function, arguments, name, error, words):
    with pytest.raises(error, match=f"^{name} must") as raised:
        jax.eval_shape(lambda: function(**arguments))
    assert words in str(raised.value)


@pytest.mark.parametrize(("name", "value", "error", "words"), WRONG + WRONG_FORWARD)
def test_forward(name, value, error, words):
    assert_refused(ops.sdpa_forward_jax, GOOD | {name: value}, name, error, words)


@pytest.mark.parametrize(("name", "value", "error", "words"), WRONG + WRONG_BACKWARD)
def test_backward(name, value, error, words):
    assert_refused(ops.sdpa_backward_jax, GOOD | SAVED | {name: value}, name, error, words)


@pytest.mark.parametrize("heads", [0, 3, 8])
def test_key_heads_must_divide(heads):
    arguments = GOOD | dict.fromkeys(("key", "value"), array(2, 9, heads, 16))
    assert_refused(ops.sdpa_forward_jax, arguments, "key", ValueError, "divides query's 4")


@pytest.mark.parametrize(("name", "value"), [("is_causal", True), ("local_window_size", 3)])
def test_static_option_that_is_traced(name, value):
    with pytest.raises(TypeError, match=f"^{name} must .* known while tracing"):
        jax.jit(ops.sdpa_forward_jax)(**GOOD, **{name: value})
