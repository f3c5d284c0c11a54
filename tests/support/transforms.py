"""The transform suite that every op inherits. It reads the op's declaration for what to split."""

import contextlib
import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_same, normal

AXES = ("x", "y")
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[-(]"
)


def collectives(function, *args):
    return set(COLLECTIVE.findall(jax.jit(function).lower(*args).compile().as_text()))


@contextlib.contextmanager
def emulated_devices():
    with cudnn_jax.testing.emulate(), jax.default_device(jax.devices("cpu")[0]):
        yield jax.devices("cpu")


def make_mesh(devices, shape, axis_type):
    grid = np.array(devices[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, AXES, axis_types=(axis_type,) * 2)


def stack(trees, axis=0):
    return jax.tree.map(lambda *xs: jnp.stack(xs, axis), *trees)


def assert_choices_do_not_mix(function, expected, inputs):
    """One trace of `function` is differentiated by the first input, by the last, and so on."""
    names, traced = sorted(inputs), jax.make_jaxpr(function)(inputs)

    def linearize(name):
        def loss(x):
            operands = [x if each == name else inputs[each] for each in names]
            (out,) = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *operands)
            return jnp.sin(out.astype(jnp.float32)).sum()

        return jax.vjp(loss, inputs[name])[1]

    turns = names[0], names[-1], names[0]
    for name, pull_back in zip(turns, list(map(linearize, turns)), strict=True):
        assert_same(*pull_back(1.0), expected[name])


# For an op that is slow to emulate. These tests meet its own rules; the rest, mostly shared code.
sampled_suite = pytest.mark.thorough(
    but=(
        "test_jit",
        "test_backward_function_equals_vjp",
        "test_unwanted_gradients_are_not_computed",
        "test_grad_of_nested_vmap",
        "test_checkpoint",
        "test_mesh",
    )
)


class TransformSuite:
    """A subclass gives `op`, `implementation`, and these three methods.

    inputs(seed)                             a dict of floating-point arrays
    forward(inputs, implementation)          the first output
    backward(d_out, inputs, implementation)  a dict of gradients, from the public backward function
    """

    implementation = "cudnn"
    stages = ()
    """The names of further passes that the op runs."""
    split = ()
    """The dimensions to shard, if not the first that are parallel."""
    poison = jnp.nan
    """A factor of the first input that makes the op give NaN."""
    shards_talk = False
    """Whether the forward pass needs an all-reduce."""
    gradients_differ_by = 2**-6
    """Where a cotangent is rounded otherwise, as when lanes sum it or XLA fuses into it."""

    @pytest.fixture(autouse=True)
    def _kernels(self):
        with machine.kernels():
            yield

    @pytest.fixture(params=["emulated", pytest.param("one_gpu", marks=pytest.mark.gpu)])
    def grid(self, request):
        """Devices, and the shape of a mesh over them."""
        if request.param == "one_gpu":
            yield jax.devices(), (1, 1)
        else:
            with emulated_devices() as devices:
                yield devices, (2, 2)

    def kernel(self, inputs):
        return self.forward(inputs, self.implementation)

    def definition(self, inputs):
        return self.forward(inputs, "xla")

    @staticmethod
    def gradient(function):
        return jax.grad(lambda x: jnp.sin(function(x).astype(jnp.float32)).sum())

    def both(self, function):
        return lambda inputs: (function(inputs), self.gradient(function)(inputs))

    def dims(self, name, x):
        """The public function may put axes of size 1 in front."""
        return self.op.dims[name][len(self.op.dims[name]) - x.ndim :]

    def specs(self, inputs):
        """The op's first two parallel dimensions go on the mesh's two axes."""
        present = {dim for name, x in inputs.items() for dim in self.dims(name, x)}
        parallel = self.split or (dim for dim in self.op.parallel if dim in present)
        axis_of = dict(zip(parallel, AXES, strict=False))

        def spec(name, x):
            dims = zip(self.dims(name, x), x.shape, strict=True)
            return P(*(axis_of.get(dim) if size > 1 else None for dim, size in dims))

        out = jax.eval_shape(self.definition, inputs)
        return {n: spec(n, x) for n, x in inputs.items()}, spec(next(iter(self.op.outputs)), out)

    def place(self, inputs, mesh):
        specs, _ = self.specs(inputs)
        return {n: jax.device_put(x, NamedSharding(mesh, specs[n])) for n, x in inputs.items()}

    def assert_runs_on_shards(self, function, placed):
        choices = cudnn_jax.explain(function, placed)
        passes = {f"{self.op.name}_{direction}" for direction in ("forward", "backward")}
        assert {choice.op for choice in choices} == {*passes, *self.stages}
        for choice in choices:
            assert choice.implementation == self.implementation
            for name, x in placed.items() if choice.op in passes else ():
                shape = choice.operands[name].shape
                assert shape[len(shape) - x.ndim :] == x.sharding.shard_shape(x.shape)

    def assert_only_sums(self, forward, placed):
        """The forward pass talks to nobody, and the backward only sums shared gradients."""
        is_split = self.shards_talk and len(jax.tree.leaves(placed)[0].devices()) > 1
        assert collectives(forward, placed) == ({"all-reduce"} if is_split else set())
        shared = any(shard.replica_id for x in placed.values() for shard in x.addressable_shards)
        assert collectives(self.gradient(forward), placed) == ({"all-reduce"} if shared else set())

    def test_eager(self):
        inputs = self.inputs(0)
        expected = self.both(self.definition)(inputs)
        assert_same(self.both(self.kernel)(inputs), expected)
        with jax.disable_jit():
            assert_same(self.both(self.kernel)(inputs), expected)

    def test_debug_nans(self):
        first, *_ = inputs = self.inputs(0)
        spoilt = inputs | {first: inputs[first] * self.poison}
        with jax.debug_nans(True):
            self.both(self.kernel)(inputs)
            for function in (self.kernel, jax.jit(self.both(self.kernel))):
                with pytest.raises(FloatingPointError, match=self.op.name):
                    function(spoilt)

    def test_jit(self):
        inputs = self.inputs(0)
        assert_same(jax.jit(self.both(self.kernel))(inputs), self.both(self.definition)(inputs))

    def test_backward_function_equals_vjp(self):
        inputs = self.inputs(0)
        out, pull_back = jax.vjp(self.definition, inputs)
        d_out = normal(9, out.shape, out.dtype)
        for implementation in (self.implementation, "xla"):
            assert_same(self.backward(d_out, inputs, implementation), pull_back(d_out)[0])

    def test_unwanted_gradients_are_not_computed(self):
        inputs = self.inputs(0)
        first = next(iter(inputs))
        by_grad = self.gradient(lambda x: self.kernel(inputs | {first: x}))

        def by_backward(x):
            given = inputs | {first: x}
            return self.backward(self.kernel(given), given, self.implementation)[first]

        for function in (by_grad, by_backward):
            assert cudnn_jax.explain(function, inputs[first])[-1].results == (f"d_{first}",)

    def test_gradients_of_different_inputs_in_turn(self):
        inputs = self.inputs(0)
        assert_choices_do_not_mix(self.kernel, self.gradient(self.definition)(inputs), inputs)

    def test_grad_of_grad(self):
        def penalty(function):
            def size(inputs):
                leaves = jax.tree.leaves(self.gradient(function)(inputs))
                return sum(jnp.square(x.astype(jnp.float32)).sum() for x in leaves)

            return jax.jit(jax.grad(size))

        inputs = self.inputs(0)
        exact = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
        assert_same(penalty(self.kernel)(inputs), penalty(self.definition)(exact), 2**-5)

    def test_jvp_needs_xla(self):
        inputs, tangents = self.inputs(0), self.inputs(1)
        out, tangent = jax.jvp(self.definition, (inputs,), (tangents,))
        assert tangent.shape == out.shape and tangent.any()
        with pytest.raises(TypeError, match="custom_vjp"):
            jax.jvp(self.kernel, (inputs,), (tangents,))

    def test_vmap_over_every_mix_of_operands(self):
        lanes = [self.inputs(seed) for seed in range(3)]
        one = jax.jit(self.both(self.kernel))
        for mapped in itertools.product((True, False), repeat=len(lanes[0])):
            axes = {
                n: i % 2 if m else None
                for i, (n, m) in enumerate(zip(lanes[0], mapped, strict=True))
            }
            if not any(mapped):
                continue
            each = [{n: lanes[0][n] if axes[n] is None else x[n] for n in x} for x in lanes]
            batched = {
                n: lanes[0][n] if axis is None else stack([x[n] for x in lanes], axis)
                for n, axis in axes.items()
            }
            actual = jax.jit(jax.vmap(self.both(self.kernel), (axes,)))(batched)
            assert_same(actual, stack([one(x) for x in each]))

    def test_grad_of_nested_vmap(self):
        inputs = self.inputs(0)
        first, last = next(iter(inputs)), next(reversed(inputs))
        inputs[first] = stack([self.inputs(seed)[first] for seed in range(2)])
        inputs[last] = stack([inputs[last] * factor for factor in (1, -0.5, 0.75)])

        def nested(function):
            for name in (first, last):
                function = jax.vmap(function, ({n: 0 if n == name else None for n in inputs},))
            return jax.jit(self.both(function))(inputs)

        assert_same(nested(self.kernel), nested(self.definition), self.gradients_differ_by)

    @pytest.mark.parametrize(("saved", "forward_calls"), [(True, 1), (False, 2)])
    def test_checkpoint(self, saved, forward_calls):
        inputs = self.inputs(0)
        policy = jax.checkpoint_policies.save_only_these_names(self.op.name) if saved else None
        gradient = jax.jit(self.gradient(jax.checkpoint(self.kernel, policy=policy)))
        first_pass = self.stages[0] if self.stages else f"{self.op.name}_forward"
        calls = re.findall(rf"call @{first_pass}_", gradient.lower(inputs).as_text())
        assert len(calls) == forward_calls
        assert_same(gradient(inputs), self.gradient(self.definition)(inputs))

    def test_scan(self):
        steps = stack([self.inputs(seed) for seed in range(3)])

        def scanned(function):
            return jax.jit(self.both(lambda xs: jax.lax.map(function, xs)))(steps)

        assert_same(scanned(self.kernel), scanned(self.definition))

    def test_pmap(self, grid):
        devices, (count, _) = grid
        first, *others = inputs = self.inputs(0)
        inputs[first] = stack([self.inputs(seed)[first] for seed in range(count)])
        axes = ({first: 0} | dict.fromkeys(others),)
        mapped = jax.pmap(self.kernel, in_axes=axes, devices=devices[:count])
        expected = self.both(jax.vmap(self.definition, axes))(inputs)
        assert_same(jax.device_get(self.both(mapped)(inputs)), expected)

    @pytest.mark.parametrize("check_vma", [True, False])
    def test_shard_map(self, grid, check_vma):
        inputs, mesh = self.inputs(0), make_mesh(*grid, AxisType.Auto)
        specs, out_spec = self.specs(inputs)
        mapped = jax.shard_map(
            self.kernel, mesh=mesh, in_specs=(specs,), out_specs=out_spec, check_vma=check_vma
        )
        placed = self.place(inputs, mesh)
        assert_same(jax.jit(self.both(mapped))(placed), self.both(self.definition)(inputs))
        self.assert_runs_on_shards(self.gradient(mapped), placed)
        self.assert_only_sums(mapped, placed)

    def test_backward_function_under_shard_map(self, grid):
        inputs, mesh = self.inputs(0), make_mesh(*grid, AxisType.Auto)
        specs, out_spec = self.specs(inputs)
        out, pull_back = jax.vjp(self.definition, inputs)
        backward = functools.partial(self.backward, implementation=self.implementation)
        mapped = jax.shard_map(backward, mesh=mesh, in_specs=(out_spec, specs), out_specs=specs)
        assert_same(jax.jit(mapped)(out, inputs), pull_back(out)[0])

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
    def test_mesh(self, grid, axis_type):
        inputs, mesh = self.inputs(0), make_mesh(*grid, axis_type)
        expected = self.both(self.definition)(inputs)
        placed, (_, out_spec) = self.place(inputs, mesh), self.specs(inputs)
        for context in (jax.set_mesh, contextlib.nullcontext):
            with context(mesh):
                out, gradients = jax.jit(self.both(self.kernel))(placed)
                assert_same((out, gradients), expected)
                assert out.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), out.ndim)
                assert axis_type == AxisType.Auto or jax.typeof(out).sharding.spec == out_spec
                self.assert_runs_on_shards(self.gradient(self.kernel), placed)
                self.assert_only_sums(self.kernel, placed)
                plain = jax.jit(self.both(self.definition))(placed)
                assert_same(plain, expected, self.gradients_differ_by)
        with jax.set_mesh(mesh):
            assert_same(self.both(self.kernel)(placed), expected)

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
    def test_backward_function_on_a_mesh(self, axis_type):
        with emulated_devices() as devices:
            inputs, mesh = self.inputs(0), make_mesh(devices, (2, 2), axis_type)
            out, pull_back = jax.vjp(self.definition, inputs)
            expected = pull_back(out)[0]
            with jax.set_mesh(mesh):
                backward = jax.jit(lambda x: self.backward(self.kernel(x), x, self.implementation))
                assert_same(backward(self.place(inputs, mesh)), expected)

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
    @pytest.mark.parametrize("implementation", ["kernel", "definition"])
    def test_vmap_over_a_sharded_axis(self, axis_type, implementation):
        with emulated_devices() as devices:
            first, *others = inputs = self.inputs(0)
            inputs[first] = stack([self.inputs(seed)[first] for seed in range(4)])
            axes = ({first: 0} | dict.fromkeys(others),)
            expected = self.both(jax.vmap(self.definition, axes))(inputs)
            function = self.both(jax.vmap(getattr(self, implementation), axes))
            with jax.set_mesh(make_mesh(devices, (4, 1), axis_type)):
                placed = {
                    n: jax.device_put(x, P("x") if n == first else P()) for n, x in inputs.items()
                }
                assert_same(jax.jit(function)(placed), expected)
                assert collectives(function, placed) == ({"all-reduce"} if others else set())

    def test_grad_of_grad_on_an_explicit_mesh(self):
        def penalty(inputs):
            leaves = jax.tree.leaves(self.gradient(self.kernel)(inputs))
            return sum(jnp.square(x.astype(jnp.float32)).sum() for x in leaves)

        with emulated_devices() as devices:
            inputs, mesh = self.inputs(0), make_mesh(devices, (2, 2), AxisType.Explicit)
            expected = jax.jit(jax.grad(penalty))(inputs)
            with jax.set_mesh(mesh):
                assert_same(jax.jit(jax.grad(penalty))(self.place(inputs, mesh)), expected, 2**-5)

    def test_auto_axes_of_an_explicit_mesh(self):
        with emulated_devices() as devices:
            inputs, mesh = self.inputs(0), make_mesh(devices, (2, 2), AxisType.Explicit)
            expected, (_, out_spec) = self.both(self.definition)(inputs), self.specs(inputs)
            with jax.set_mesh(mesh):
                auto = jax.sharding.auto_axes(self.kernel, out_sharding=out_spec)
                assert_same(jax.jit(self.both(auto))(self.place(inputs, mesh)), expected)

    def test_mesh_of_both_axis_types(self):
        with emulated_devices() as devices:
            first, *_ = inputs = self.inputs(0)
            expected = self.both(self.definition)(inputs)
            types = AxisType.Explicit, AxisType.Auto
            with jax.set_mesh(jax.make_mesh((2, 2), AXES, types, devices=devices[:4])):
                placed = {
                    n: jax.device_put(x, P("x") if n == first else P()) for n, x in inputs.items()
                }
                assert_same(jax.jit(self.both(self.kernel))(placed), expected)

    @pytest.mark.parametrize("other", [AxisType.Auto, AxisType.Explicit], ids=str)
    def test_partly_manual_mesh(self, other):
        with emulated_devices() as devices:
            inputs = self.inputs(0)
            expected = self.both(self.definition)(inputs)
            specs, out_spec = jax.tree.map(
                lambda spec: P(*(axis if axis == "x" else None for axis in spec)),
                self.specs(inputs),
            )
            mesh = make_mesh(devices, (2, 2), other)
            placed = self.place(inputs, mesh)
            with jax.set_mesh(mesh):
                mapped = jax.shard_map(
                    self.kernel, in_specs=(specs,), out_specs=out_spec, axis_names={"x"}
                )
                # On a CPU this pass of XLA's aborts on any bfloat16 sum in a partly manual mesh.
                options = {"xla_disable_hlo_passes": "all-reduce-promotion"}
                assert_same(jax.jit(self.both(mapped), compiler_options=options)(placed), expected)

    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
    def test_sharding_a_dimension_that_is_not_parallel(self, axis_type):
        with emulated_devices() as devices:
            first, *_ = inputs = self.inputs(0)
            expected = self.both(self.definition)(inputs)
            dims = self.dims(first, inputs[first])
            serial = next((d for d in dims if d not in self.op.parallel), dims[-1])
            spec = P(*("y" if dim == serial else None for dim in dims))
            with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
                placed = {
                    n: jax.device_put(x, spec if n == first else P()) for n, x in inputs.items()
                }
                assert_same(jax.jit(self.both(self.kernel))(placed), expected)
