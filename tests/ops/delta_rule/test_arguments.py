import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops
from tests.support.delta_rule import GATED, KIMI, TOKENS, Case

INPUTS = Case(KIMI, 6, 2, (2, 2, 4), (8, 3)).inputs()
IDS, STATE = np.zeros((2, 6), int), np.zeros((2, 4, 3, 8), np.float32)
SOFTPLUS = {"gate_activation": "softplus"}


def zeros(*shape):
    return jnp.zeros(shape, jnp.bfloat16)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": zeros(6, 2, 8)}, r"key must be \[B, T, heads, K\]"),
        ({"query": zeros(2, 5, 2, 8)}, "query must be .* as in key"),
        ({"query": zeros(2, 6, 2, 4)}, "query must be as wide as key"),
        ({"query": zeros(2, 6, 3, 8)}, "query must have heads that divide beta's 4"),
        ({"value": zeros(2, 6, 8, 3)}, "value must have heads that divide"),
        ({"value": np.zeros((2, 6, 4, 3), np.float32)}, "value must have the dtype of key"),
        ({"gate": zeros(2, 6, 4)}, r"gate must be \[B, T, H, K\]"),
        ({"beta": zeros(2, 6)}, r"beta must be \[B, T, H\]"),
        ({"beta": np.zeros((2, 6, 4), int)}, "beta must have one of the dtypes"),
        ({"scale": np.inf}, "scale must be finite"),
        ({"normalize_query_key": 1}, "normalize_query_key must be a Python bool"),
        ({"gate_activation": "relu"}, "gate_activation must be one of"),
        ({"beta_activation": True}, "beta_activation must be one of"),
        ({"a_log": zeros(4)}, "a_log needs gate_activation"),
        ({"dt_bias": zeros(32), **SOFTPLUS}, r"dt_bias must have the shape of \[H, K\]"),
        ({"gate_lower_bound": -1, **SOFTPLUS}, "gate_lower_bound needs"),
        ({"gate_lower_bound": 5, "gate_activation": "sigmoid"}, "must not be positive"),
        ({"initial_state": STATE.mT}, r"initial_state must have the shape of \[B, H, V, K\]"),
        ({"initial_state": STATE, "segment_ids": IDS}, r"shape of \[B, S, H, V, K\]"),
        ({"segment_ids": IDS[0]}, "segment_ids must have the shape"),
        ({"segment_ids": IDS, "return_final_state": True}, "num_segments must say"),
        ({"num_segments": 2}, "num_segments needs segment_ids"),
        ({"axis_name": "x"}, "axis_name must name an axis"),
        ({"precision": "best"}, "precision must be"),
    ],
)
def test_errors_name_the_argument(changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ops.kimi_delta_attention_forward_jax(**INPUTS | changes)


def test_errors_of_the_other_functions():
    with pytest.raises(ValueError, match=r"gate must be \[B, T, H\]"):
        Case(GATED)(INPUTS)
    token = [INPUTS[name][:, 0] for name in TOKENS]
    with pytest.raises(ValueError, match=r"state must be \[S, H, V, K\]"):
        ops.kimi_delta_attention_update_forward_jax(*token, STATE.mT)
    with pytest.raises(ValueError, match="state must have a slot for each of 2 rows"):
        ops.kimi_delta_attention_update_forward_jax(*token, STATE[:1])
    with pytest.raises(TypeError, match="segment_ids is not an argument"):
        ops.kimi_delta_attention_update_forward_jax(*token, STATE, segment_ids=IDS)
    query, key, value, gate, beta = map(INPUTS.get, TOKENS)
    with pytest.raises(ValueError, match="d_out must have heads that equal"):
        ops.kimi_delta_attention_summary_backward_jax(value[:, :, :2], query, key, gate, beta)
    with pytest.raises(ValueError, match="d_out must have the shape"):
        ops.kimi_delta_attention_backward_jax(query, value, {}, **INPUTS)


def test_a_sharded_row_has_no_states_for_its_segments():
    options = {"segment_ids": IDS, "initial_state": STATE[:, None], "axis_name": "x"}
    run = jax.vmap(lambda _: Case(KIMI)(INPUTS, None, **options), axis_name="x")
    with pytest.raises(ValueError, match="axis_name with segment_ids"):
        run(jnp.zeros(2))
