"""Every process lowers the same program, as clusters and JAX's compilation cache need."""

import functools
import hashlib

import jax
import jax.numpy as jnp

import cudnn_jax
from cudnn_jax._probes import PROBES
from tests.support import machine
from tests.support.own_kernels import with_gradients

CASES = {
    **PROBES,
    "layer_norm on cuDNN": PROBES["layer_norm"]._replace(kernel="cudnn"),
    "padded heads on Triton": PROBES["sdpa"]._replace(kernel="triton", shapes=[(1, 9, 2, 5)] * 3),
}


def run(probe, inputs):
    def call(inputs):
        return probe.call(*inputs, implementation=probe.kernel)

    return with_gradients(call, inputs) if probe.has_backward else call(inputs)


def print_digests():
    for name, probe in CASES.items():
        types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in probe.shapes]
        with cudnn_jax.testing.emulate():
            text = jax.jit(functools.partial(run, probe)).lower(types).as_text()
        print(name, hashlib.sha256(text.encode()).hexdigest())


@machine.needs_extension
def test_programs_do_not_depend_on_the_order_of_sets():
    code = "from tests.primitive.test_same_program import print_digests; print_digests()"
    first, second = (
        machine.run_python(code, PYTHONHASHSEED=seed, JAX_PLATFORMS="cpu").stdout.splitlines()
        for seed in (1, 2)
    )
    assert len(first) == len(CASES)
    assert first == second
