import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops

A, B, SIZES = jnp.ones((6, 200)), jnp.ones((2, 200, 200)), np.array([2, 3])


def plain(**changes):
    return ops.grouped_gemm_forward_jax(**{"a": A, "b": B, "group_sizes": SIZES} | changes)


def glu(**changes):
    given = {"a": A, "gate_weight": B, "up_weight": B, "group_sizes": SIZES}
    return ops.grouped_gemm_glu_forward_jax(**given | changes)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (plain, "a", A[None]),
        (plain, "a", A.astype(int)),
        (plain, "b", B[0]),
        (plain, "b", B[:, :3]),
        (plain, "group_sizes", SIZES[:1]),
        (plain, "group_sizes", [1, 2, 3]),
        (plain, "group_sizes", SIZES[None]),
        (plain, "group_sizes", [1.0, 2.0]),
        (plain, "group_sizes", None),
        (plain, "group_offset", 1),
        (plain, "group_offset", np.int32(-1)),
        (plain, "group_offset", SIZES),
        (plain, "group_offset", 0.0),
        (plain, "bias", jnp.ones(200)),
        (plain, "bias", jnp.ones((2, 200), bool)),
        (plain, "a_scale", jnp.ones(6)),
        (plain, "a_scale", jnp.ones((6, 200))),
        (plain, "b_scale", jnp.ones(2)),
        (plain, "b_scale", jnp.ones((2, 2, 2))),
        (plain, "out_dtype", jnp.float8_e4m3fn),
        (plain, "preferred_element_type", jnp.int32),
        (plain, "precision", "utmost"),
        (glu, "up_weight", B[:1]),
        (glu, "up_bias", jnp.ones((3, 200))),
        (glu, "router_weight", jnp.ones((6, 1))),
        (glu, "activation", "geglu"),
        (glu, "activation", jax.nn.gelu),
        (glu, "gate_scale", jnp.ones((2, 3, 1))),
    ],
)
def test_the_error_names_the_argument(function, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        function(**{name: value})


def test_sizes_beyond_int32_do_not_wrap_around():
    assert plain(group_sizes=np.array([2**32 + 1, 1])).all()


def test_an_offset_may_have_the_shape_that_ragged_dot_describes():
    out = plain(group_sizes=[1, 2, 2], group_offset=jnp.array([1]))
    assert out.any(1).tolist() == [False, True, True, True, True, False]


def test_ragged_dots_positional_arguments_under_strict_promotion():
    arguments = A.astype("bfloat16"), B.astype("bfloat16"), SIZES, "highest", jnp.float32
    with jax.numpy_dtype_promotion("strict"):
        out = ops.grouped_gemm_forward_jax(*arguments)
    np.testing.assert_array_equal(out, jax.lax.ragged_dot(*arguments), strict=True)
