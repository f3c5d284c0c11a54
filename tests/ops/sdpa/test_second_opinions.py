"""The definition against jax.nn, and the kernels against PyTorch."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

from cudnn_jax import ops
from tests.support import machine
from tests.support.attention import Case, assert_matches, cotangents_for, ours, visible
from tests.support.attention_cases import random_case
from tests.support.compare import assert_same, normal, wide


@pytest.mark.parametrize("seed", machine.first(range(12), 6))
def test_definition_means_what_jax_nn_means(seed):
    case = Case(**vars(random_case(1000 + seed)) | {"dtype": "float32", "value_dim": 0})
    inputs, options = case.inputs(), case.options()
    # The one difference: where a query sees nothing, jax.nn averages the values.
    sees = visible(case.logits_shape(), options).any(-1).swapaxes(1, 2)[..., None]

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, inputs):
        out, pull_back = jax.vjp(lambda x: function(**x, **options) * sees, inputs)
        return out, pull_back(cotangents_for(inputs)[0])

    with jax.default_matmul_precision("highest"):
        actual = run(functools.partial(ops.sdpa_forward_jax, implementation="xla"), inputs)
        expected = run(jax.nn.dot_product_attention, inputs)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), actual, expected
    )


@pytest.mark.parametrize("window", [3, (2, 0), (0, 5), (4, -1), [1, 1]], ids=str)
def test_unbatched_input_and_forms_of_window(window):
    q, k, v, bias = (normal(i, s, "float32") for i, s in enumerate([(9, 2, 8)] * 3 + [(9,)]))
    with jax.default_matmul_precision("highest"):
        out = ops.sdpa_forward_jax(q, k, v, bias, local_window_size=window, implementation="xla")
        expected = jax.nn.dot_product_attention(q, k, v, bias, local_window_size=window)
    assert_same(out[1:], expected[1:], 1e-5)


@pytest.mark.parametrize("seed", machine.sampled(range(8), 3))
def test_backward_definition(seed):
    """Without a GPU, implementation=None is the primitives lowered to their definitions."""
    case = random_case(2000 + seed)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches(case.inputs(), case.options(), through_lse=True, implementation=None)


def test_float64_stays_float64():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        q = jnp.asarray(np.random.default_rng(0).standard_normal((1, 5, 2, 4)))
        options = {"is_causal": True, "key_value_seq_lengths": np.array([2**40])}
        jax.test_util.check_grads(
            lambda q: ops.sdpa_forward_jax(q, q, q, **options, return_residual=True),
            (q,),
            order=2,
            modes=["rev"],
        )


@pytest.mark.parametrize(
    "case",
    [
        Case(is_causal=True, key_heads=2),
        Case(queries=77, keys=200, head_dim=20, bias="nts", window=(40, 9)),
    ],
    ids=str,
)
@pytest.mark.parametrize("implementation", ["cudnn", "triton"])
def test_pytorch_agrees(case, implementation):
    torch = pytest.importorskip("torch")
    inputs, options = case.inputs(), case.options()
    cotangents = cotangents_for(inputs)
    with machine.kernels():
        actual = ours(inputs, options, cotangents, False, implementation)

    leaves = {name: torch.tensor(wide(x), requires_grad=True) for name, x in inputs.items()}
    hidden = torch.tensor(np.where(visible(case.logits_shape(), options), 0, -np.inf))
    out = torch.nn.functional.scaled_dot_product_attention(
        *(leaves[name].transpose(1, 2) for name in ("query", "key", "value")),
        attn_mask=hidden + leaves.get("bias", 0),
        enable_gqa=True,
    ).transpose(1, 2)
    out.backward(torch.tensor(wide(cotangents[0])))
    expected = {"out": out.detach().numpy()} | {n: x.grad.numpy() for n, x in leaves.items()}
    assert_same({name: actual[name] for name in expected}, expected)
