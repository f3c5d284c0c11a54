"""From a traced call of an op to its launches, with no XLA and no JAX back end."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax

from cudnn_jax._primitive import choice, config, lanes, tuning
from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax._primitive.launcher import Launcher, plan_kernel, step_p
from cudnn_jax._runtime import kernels, native, sequence
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.graph._program import Program
from cudnn_jax.ops._variants.glue import values
from cudnn_jax.ops._variants.glue.evaluator import Evaluator, program_of, types_of
from cudnn_jax.ops._variants.glue.values import Value

_NO_PLAN = native.Plan("", 0)


def lower(name: str, program: Program, types: Sequence[Any]) -> sequence.Schedule:
    """Under settings that have a `device`. `types` are the inputs'. Raises `UnsupportedError`."""
    inputs = [values.stored(t.shape, t.dtype.name) for t in types]
    lowering = _Lowering(_plan)
    try:
        outputs = lowering.results(inputs, lowering.run(program, inputs))
    except Unsupported as reason:
        raise UnsupportedError(
            f"{name} with these options needs XLA, for work that our compiler refuses: {reason}. "
            f"Call {name}_jax."
        ) from None
    return sequence.schedule(lowering.launches, *(list(map(_buffer, x)) for x in (inputs, outputs)))


def _plan(step: Step) -> tuple[Step, native.Plan]:
    settings = config.current()
    assert step.kernel and settings.device is not None
    kernels.load(step.kernel)
    return (step, _NO_PLAN) if settings.emulate else plan_kernel(step, settings.device)


def _buffer(x: Value) -> sequence.Buffer:
    assert x.place
    return x.place.buffer


class _Lowering(Evaluator):
    def results(self, inputs: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
        """Each in a buffer that is all its own."""
        found, taken = self.in_memory(xs), set(map(_buffer, inputs))
        for number, x in enumerate(found):
            buffer = _buffer(x)
            if buffer in taken or buffer.contents is not None or buffer.nbytes != x.nbytes:
                (found[number],) = self.copies([x])
            taken.add(buffer)
        return found

    def apply(
        self, name: str, params: Mapping[str, Any], xs: Sequence[Value], types: Sequence[Any]
    ) -> Sequence[Any]:
        if name == step_p.name:
            step, plan = params["planned"]()
            results = [values.stored(t.shape, t.dtype) for t in step.results]
            self.step(step, plan or _NO_PLAN, xs, results)
            return results
        if not isinstance(call := params.get("call"), Call):
            return super().apply(name, params, xs, types)
        wanted = tuple(itertools.compress(call.results, params["are_read"]))
        found = dict(zip(wanted, self._call(call.replace(results=wanted), xs), strict=True))
        return [found.get(name) for name in call.results]

    def _call(self, call: Call, xs: Sequence[Value]) -> list[Value]:
        """On the first implementation whose steps and glue can both be had."""
        types, on_gpu = types_of(xs), not call.settings.emulate
        if choice.has_nothing_to_launch(call, types):
            return self.trace(functools.partial(lanes.define, call), xs)
        decision, refusals = tuning.recall(call, types), {}
        for name in choice.candidates(call, types, decision):
            settings = dataclasses.replace(call.settings, implementation=cast(Any, name))
            launcher = Launcher(call.replace(settings=settings), on_gpu, decision.engines)
            try:
                if name in decision.wrong:
                    raise Unsupported("its results differ from the definition's")
                traced = jax.make_jaxpr(lambda *x: choice.trace(launcher, name, x))(*types)  # noqa: B023
            except Unsupported as reason:
                refusals[name] = str(reason)
                continue
            try:
                return self.run(program_of(traced), xs)
            except Unsupported as reason:
                refusals[name] = f"it needs XLA, for work that our compiler refuses: {reason}"
                if call.is_random:  # The other pass may run on this one, and draws as it does.
                    break
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in refusals.items())
        raise UnsupportedError(
            f"No kernel supports {call.describe(types)} outside JAX, on "
            f"{choice.describe_platform(call, on_gpu)}.{reasons}\nCall the op's _jax variant."
        )
