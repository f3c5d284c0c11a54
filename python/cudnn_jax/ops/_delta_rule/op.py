"""The declarations. Shapes depend on the kind of gate, and on whether rows are packed."""

import functools

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._delta_rule import definition, summaries, triton

KIMI, GATED = "kimi_delta_attention", "gated_delta_net"


def _inputs(name: str, tokens: str, *vectors: str) -> dict[str, str]:
    channels = " k" if name == KIMI else ""
    widths = {"query": "k", "key": "k", "value": "v", "d_out": "v"}
    return {each: f"{tokens} n {widths[each]}" for each in vectors} | {
        "gate": f"{tokens} n{channels}",
        "beta": f"{tokens} n",
        "a_log": "n",
        "dt_bias": f"n{channels}",
    }


def _states(is_packed: bool) -> tuple[str, str]:
    """The dimensions of a state, and of a transition."""
    heads = "b s n" if is_packed else "b n"
    return f"{heads} v k", f"{heads} k j"


@functools.cache
def attention(name: str, *, is_packed: bool) -> Op:
    state, _ = _states(is_packed)
    return Op(
        name=name,
        inputs=_inputs(name, "b t", "query", "key", "value")
        | {"initial_state": state, "segment_ids": "b t"},
        outputs={"out": "b t n v", "final_state": state},
        parallel=("b", "n"),
        forward=Pass(definition.forward, {"triton": triton.forward}),
        backward=Pass(None, {"triton": triton.backward}),
    )


@functools.cache
def summary(name: str, *, is_packed: bool) -> Op:
    state, transition = _states(is_packed)
    return Op(
        name=f"{name}_summary",
        inputs=_inputs(name, "b t", "key", "value")
        | {"initial_state": state, "segment_ids": "b t"},
        outputs={"final_state": state, "transition": transition},
        parallel=("b", "n"),
        forward=Pass(summaries.forward, {"triton": triton.summary}),
        backward=None,
    )


@functools.cache
def reverse_summary(name: str, *, is_packed: bool) -> Op:
    """It is no pass of `summary`, since it is not that op's derivative."""
    state, transition = _states(is_packed)
    return Op(
        name=f"{name}_reverse_summary",
        inputs=_inputs(name, "b t", "d_out", "query", "key")
        | {"d_final_state": state, "segment_ids": "b t"},
        outputs={"d_initial_state": state, "transition": transition},
        parallel=("b", "n"),
        forward=Pass(summaries.reverse, {"triton": triton.reverse_summary}),
        backward=None,
    )


@functools.cache
def update(name: str, *, is_indexed: bool) -> Op:
    state = "s n v k" if is_indexed else "b n v k"
    return Op(
        name=f"{name}_update",
        inputs={
            "state": state,
            **_inputs(name, "b", "query", "key", "value"),
            "state_indices": "b",
        },
        outputs={"out": "b n v", "new_state": state},
        parallel=("n",) if is_indexed else ("b", "n"),
        forward=Pass(definition.update, {"triton": triton.update}),
        backward=None,
    )
