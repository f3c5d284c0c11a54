import jax
import jax.numpy as jnp
import pytest

from cudnn_jax import ops

X, W, A, B = (jnp.ones(shape) for shape in ((2, 8, 4), (3, 4, 6), (5, 4), (4, 6)))


def conv(**changes):
    return ops.conv_forward_jax(**{"x": X, "weight": W} | changes)


def matmul(**changes):
    return ops.matmul_forward_jax(**{"a": A, "b": B} | changes)


def glu(**changes):
    return ops.gemm_glu_forward_jax(**{"x": A, "gate_weight": B, "up_weight": B} | changes)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (conv, "x", A),
        (conv, "x", X.astype("int32")),
        (conv, "weight", W[:, :2]),
        (conv, "weight", W[:0]),
        (conv, "bias", jnp.ones(5)),
        (conv, "bias", jnp.ones((2, 8, 6))),
        (conv, "skip", X),
        (conv, "strides", 0),
        (conv, "strides", (1, 1)),
        (conv, "dilation", 1.5),
        (conv, "padding", "CIRCULAR"),
        (conv, "padding", [(1, 1, 1)]),
        (conv, "groups", True),
        (conv, "x_scale", jnp.ones(4)),
        (conv, "weight_scale", jnp.ones(4)),
        (conv, "activation", "softmax"),
        (matmul, "activation", jax.nn.relu),
        (matmul, "a", A[0]),
        (matmul, "b", A),
        (matmul, "bias", jnp.ones(6, bool)),
        (matmul, "a_scale", jnp.ones((5, 4))),
        (matmul, "a_scale", jnp.ones(6)),
        (matmul, "b_scale", jnp.ones((4, 1))),
        (matmul, "out_scale", jnp.ones(6)),
        (matmul, "out_dtype", "int8"),
        (matmul, "quantize", True),
        (matmul, "precision", "exact"),
        (matmul, "return_amax", 1),
        (glu, "up_weight", B[:, :3]),
        (glu, "gate_bias", jnp.ones(5)),
        (glu, "activation", jax.nn.leaky_relu),
        (glu, "activation", jnp.sin),
        (glu, "activation", lambda gate, up: jnp.stack([gate, up])),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors_name_the_argument(function, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^(a and )?{name} "):
        function(**{name: value})


def test_an_activation_may_not_close_over_a_traced_array():
    with pytest.raises(TypeError, match="close over traced"):
        jax.jit(lambda limit: glu(activation=lambda gate, up: gate * up * limit))(2.0)


def test_an_activation_is_traced_at_every_call():
    factor = [1]

    def activation(gate, up):
        return gate * up * factor[0]

    first, factor[0] = glu(activation=activation), 2
    assert (glu(activation=activation) == 2 * first).all()


def test_backward_checks_what_the_forward_gave():
    out, saved = matmul(activation="gelu", return_residual=True)
    with pytest.raises(ValueError, match=r"^saved must be what the forward"):
        ops.matmul_backward_jax(out, out, saved, A, B)
    with pytest.raises(ValueError, match=r"^d_out must have the shape"):
        ops.matmul_backward_jax(out[1:], out, saved, A, B, activation="gelu")
    with pytest.raises(TypeError, match="stride"):
        ops.conv_transpose_forward_jax(X, W, stride=2)
