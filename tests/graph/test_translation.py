"""Random elementwise functions give the same as cuDNN nodes, evaluated from their description."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax._primitive.emulation.pointwise import evaluate
from cudnn_jax._runtime.pointwise import Value, Writer
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Program
from cudnn_jax.graph._translation import Translator

X, COUNT = Value("x", "float32"), Value("count", "int32")
RULES = {
    "float": [
        (jnp.tanh, "float"),
        (jax.nn.relu, "float"),
        (jax.nn.softplus, "float"),
        (jnp.sign, "float"),
        (jnp.subtract, "float", "float"),
        (jnp.multiply, "float", "float"),
        (jnp.minimum, "float", "float"),
        (lambda a, b: a / (1 + b**2), "float", "float"),
        (lambda a: (1 + abs(a)) ** -2, "float"),
        (jnp.where, "bool", "float", "float"),
        (jnp.float32, "int"),
        (jnp.float32, "bool"),
    ],
    "int": [
        (jnp.subtract, "int", "int"),
        (jnp.multiply, "int", "int"),
        (lambda a, b: a // (abs(b) + 1), "int", "int"),
        (lambda a: a % -5, "int"),
        (jnp.where, "bool", "int", "int"),
        (jnp.int32, "bool"),
    ],
    "bool": [
        (jnp.less, "int", "int"),
        (jnp.equal, "int", "int"),
        (lambda a: a > 0.3, "float"),
        (jnp.logical_not, "bool"),
        (jnp.logical_and, "bool", "bool"),
        (jnp.logical_or, "bool", "bool"),
        (jnp.logical_xor, "bool", "bool"),
    ],
}


def random_value(rng, kind, depth, leaves):
    if depth == 0:
        return rng.choice(leaves[kind])
    function, *kinds = rng.choice(RULES[kind])
    return function(*(random_value(rng, each, depth - 1, leaves) for each in kinds))


def translated(function, x, count):
    writer = Writer("node")
    translator = Translator(
        writer, lambda _: True, lambda: writer.apply("mul", COUNT, 0, dtype="int32")
    )
    program = Program.trace(function, jnp.float32(0), jnp.int32(0))
    (result,) = translator.translate(program, [lambda: X, lambda: COUNT])
    body = writer.finish("body", X, translator.as_float(result))
    assert not {"select", "and"} & {node.kind for node in body.nodes}, "cuDNN takes these for masks"
    return evaluate(body, x, {"count": count})


@pytest.mark.parametrize("seed", range(30))
def test_random_function(seed):
    def function(x, count):
        leaves = {"float": [x, x, 1.5], "int": [count, count, 3], "bool": [x < 0, count > 2, True]}
        return jnp.float32(random_value(random.Random(seed), "float", 4, leaves))

    rng = np.random.default_rng(seed)
    x, count = rng.standard_normal(64, np.float32), rng.integers(-9, 9, 64, np.int32)
    expected = jnp.broadcast_to(function(x, count), x.shape)
    np.testing.assert_allclose(translated(function, x, count), expected, rtol=1e-4, atol=1e-5)


def test_a_choice_ignores_what_it_does_not_choose():
    def function(x, _):
        return jnp.where(x > 0, jnp.log(x), jnp.where(x < -1, -jnp.inf, 2.0))

    x = np.float32([1, 0, -0.5, -2])
    assert translated(function, x, np.zeros(4, np.int32)).tolist() == [0, 2, 2, -np.inf]


def test_integers_are_compared_exactly():
    count = np.int32([2**30, 2**30 + 1])
    result = translated(lambda x, count: x + (count > 2**30), np.zeros(2, np.float32), count)
    assert result.tolist() == [0, 1]


def test_powers_of_a_negative_base():
    x, count = np.float32([-2, 0, 3]), np.zeros(3, np.int32)
    result = translated(lambda x, _: x**3.0 + x**0.0, x, count)
    np.testing.assert_array_equal(np.ravel(result), [-7, 1, 28])
    with pytest.raises(Unsupported, match="constant exponent"):
        translated(lambda x, _: x ** (x + 1), x, count)
