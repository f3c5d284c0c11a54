"""A wrong argument is an error while tracing, which names it and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops


def array(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


clipped_gradient = jax.custom_vjp(lambda x: x)
clipped_gradient.defvjp(lambda x: (x, None), lambda _, d: (jnp.clip(d, -1, 1),))

GOOD = {"query": array(2, 8, 4, 16), "key": array(2, 9, 2, 16), "value": array(2, 9, 2, 24)}
GOOD |= {"query_segment_ids": np.ones((2, 8), "int32"), "key_segment_ids": np.ones(9, "int32")}
GOOD |= {"dropout_rate": 0.1, "dropout_key": np.zeros(2, "uint32")}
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
    ("causal_alignment", "right", ValueError, "bottom_right"),
    ("query_segment_ids", np.ones((2, 8)), TypeError, "integers"),
    ("query_segment_ids", np.ones((2, 9), "int32"), ValueError, "(2, 8)"),
    ("key_segment_ids", None, ValueError, "given too"),
    ("query_segment_ids", None, ValueError, "given too"),
    ("padding_segment_id", 0.5, TypeError, "an int"),
    ("max_segments", 0, ValueError, "from 1"),
    ("dropout_rate", 1.0, ValueError, "less than 1"),
    ("dropout_key", None, TypeError, "jax.random.key"),
    ("dropout_key", 7, TypeError, "jax.random.key"),
    ("softcap", 0, ValueError, "positive"),
    ("alibi_slopes", np.ones(3), ValueError, "[batch, heads]"),
    ("sinks", np.ones(4, "int32"), TypeError, "float32"),
    ("score_mod", 3, TypeError, "a function"),
    ("score_mod", lambda s, b, h, i, j: i >= j, TypeError, "-jnp.inf"),
    ("score_mod", lambda s, *_: jnp.stack([s, s]), TypeError, "one number"),
    ("score_mod", lambda *_: None, TypeError, "one number"),
    ("key_scale", 2.0, TypeError, "float8_e4m3fn"),
    ("return_amax", True, TypeError, "float8_e4m3fn"),
    ("score_mod", lambda s, *_: clipped_gradient(s), TypeError, "custom_"),
    ("precision", "best", ValueError, "jax.lax.Precision"),
    ("implementation", "flash", ValueError, "'cudnn'"),
]
WRONG_FORWARD = [
    ("return_max_logit", 1, TypeError, "bool"),
    ("return_residual", 1, TypeError, "bool"),
    ("checkpoint_name", None, TypeError, "a string"),
]
WRONG_BACKWARD = [
    ("d_out", array(2, 8, 4, 16), ValueError, "(2, 8, 4, 24)"),
    ("out", array(2, 8, 4, 24, dtype="float32"), TypeError, "bfloat16"),
    ("saved", array(2, 4, 8, dtype="float32"), ValueError, "(2, 8, 4)"),
    ("d_out_scale", 2.0, TypeError, "float8_e4m3fn"),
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


@pytest.mark.parametrize(
    ("name", "value"),
    [("is_causal", True), ("local_window_size", 3), ("softcap", 3.0), ("dropout_rate", 0.1)],
)
def test_static_option_that_is_traced(name, value):
    with pytest.raises(TypeError, match=f"^{name} must .* known while tracing"):
        jax.jit(lambda x: ops.sdpa_forward_jax(**GOOD | {name: x}))(value)


def test_backward_names_an_unknown_option():
    with pytest.raises(TypeError, match=r"^causal is not an argument"):
        ops.sdpa_backward_jax(**GOOD, **SAVED, causal=True)
