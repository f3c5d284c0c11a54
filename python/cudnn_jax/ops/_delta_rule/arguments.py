"""From the public arguments to an op's inputs and options."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops import _runs
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._delta_rule import definition, op
from cudnn_jax.ops._delta_rule.definition import Options

DEFAULT_LOWER_BOUND = -5.0


def attention(
    name: str,
    query: Any,
    key: Any,
    value: Any,
    gate: Any,
    beta: Any,
    *,
    initial_state: Any = None,
    return_final_state: Any = False,
    **options: Any,
) -> Bound:
    tokens = {"query": query, "key": key, "value": value, "gate": gate, "beta": beta}
    returns_state = check.flag("return_final_state", return_final_state)
    inputs, frozen = _sequences(
        name, tokens, "initial_state", initial_state, returns_state, **options
    )
    return Bound(op.attention(name, is_packed="segment_ids" in inputs), inputs, frozen)


def summary(name: str, key: Any, value: Any, gate: Any, beta: Any, **options: Any) -> Bound:
    tokens = {"key": key, "value": value, "gate": gate, "beta": beta}
    return _summary(op.summary, name, tokens, "initial_state", options)


def reverse_summary(
    name: str, d_out: Any, query: Any, key: Any, gate: Any, beta: Any, **options: Any
) -> Bound:
    tokens = {"d_out": d_out, "query": query, "key": key, "gate": gate, "beta": beta}
    return _summary(op.reverse_summary, name, tokens, "d_final_state", options)


def _summary(
    declare: Callable[..., Op],
    name: str,
    tokens: Mapping[str, Any],
    entering: str,
    options: dict[str, Any],
) -> Bound:
    state = options.pop(entering, None)
    inputs, frozen = _sequences(name, tokens, entering, state, True, **options)
    if state is not None:
        inputs[entering] = inputs[entering].astype(precisions.wide_dtype(inputs["key"]))
    return Bound(declare(name, is_packed="segment_ids" in inputs), inputs, frozen)


def update(
    name: str,
    query: Any,
    key: Any,
    value: Any,
    gate: Any,
    beta: Any,
    state: Any,
    state_indices: Any,
    **options: Any,
) -> Bound:
    tokens = {"query": query, "key": key, "value": value, "gate": gate, "beta": beta}
    inputs, frozen = _tokens(name, tokens, ("N",), **options)
    state, (rows, heads) = check.real("state", state), inputs["beta"].shape
    each = heads, inputs["value"].shape[-1], inputs["key"].shape[-1]
    if state.shape[1:] != each:
        raise ValueError(f"state must be [S, H, V, K], ending in {each}, got shape {state.shape}")
    indices = _runs.state_indices(state_indices, rows, len(state))
    declared = op.update(name, is_indexed=indices is not None)
    return Bound(declared, {**inputs, "state": state, "state_indices": indices}, frozen)


def _sequences(
    name: str,
    tokens: Mapping[str, Any],
    state_name: str,
    state: Any,
    returns_state: bool,
    *,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    num_segments: Any = None,
    **options: Any,
) -> tuple[Arrays, Options]:
    inputs, frozen = _tokens(name, tokens, ("B", "T"), **options)
    state = None if state is None else check.real(state_name, state)
    given = None if state is None else state.shape[1] if state.ndim == 5 else 1
    ids, count = _runs.parse(
        segment_ids, num_segments, inputs["key"].shape[:2], given, returns_state=returns_state
    )
    if ids is not None:
        inputs["segment_ids"] = ids
    has_states = returns_state or state is not None
    frozen = frozen._replace(
        padding_id=check.padding_segment_id(padding_segment_id),
        states=1 if ids is None else count[0] if has_states else 0,
        returns_state=returns_state,
    )
    if state is not None:
        shape, layout = definition.state_type(inputs, frozen).shape, "S, " * len(count)
        inputs[state_name] = check.exactly(
            state_name, state, shape, state.dtype, f"[B, {layout}H, V, K]"
        )
    return inputs, frozen


def _tokens(
    name: str,
    tokens: Mapping[str, Any],
    lead: tuple[str, ...],
    *,
    scale: Any = None,
    normalize_query_key: Any = False,
    gate_activation: Any = None,
    a_log: Any = None,
    dt_bias: Any = None,
    gate_lower_bound: Any = None,
    beta_activation: Any = None,
    precision: Any = None,
    **unknown: Any,
) -> tuple[Arrays, Options]:
    check.no_others(unknown)
    inputs = {each: check.real(each, x) for each, x in tokens.items()}
    _check_shapes(name, inputs, lead)
    if gate_activation is not None:
        check.one_of("gate_activation", gate_activation, definition.GATE_ACTIVATIONS)
    if beta_activation is not None:
        check.one_of("beta_activation", beta_activation, list(definition.BETA_RANGES))

    per_token = inputs["gate"].shape[len(lead) :]
    for each, x, shape in (("a_log", a_log, per_token[:1]), ("dt_bias", dt_bias, per_token)):
        if x is None:
            continue
        if gate_activation not in ("softplus", "sigmoid"):
            raise ValueError(f'{each} needs gate_activation="softplus" or "sigmoid"')
        x = check.real(each, x)
        inputs[each] = check.shaped(each, x, shape, "[H, K]" if shape[1:] else "[H]")
    if gate_lower_bound is None:
        gate_lower_bound = DEFAULT_LOWER_BOUND
    elif gate_activation != "sigmoid":
        raise ValueError('gate_lower_bound needs gate_activation="sigmoid"')
    if check.number("gate_lower_bound", gate_lower_bound) > 0:
        raise ValueError(f"gate_lower_bound must not be positive, got {gate_lower_bound!r}")

    channels = max(inputs["key"].shape[-1], 1)
    return inputs, Options(
        channels**-0.5 if scale is None else check.number("scale", scale),
        check.flag("normalize_query_key", normalize_query_key),
        gate_activation,
        float(gate_lower_bound),
        beta_activation,
        precisions.freeze(precision),
    )


def _check_shapes(name: str, inputs: Arrays, lead: tuple[str, ...]) -> None:
    key, beta, layout = inputs["key"], inputs["beta"], ", ".join(lead)

    def require(each: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{each} must be {expected}, got shape {inputs[each].shape}")

    require("key", key.ndim == len(lead) + 2, f"[{layout}, heads, K]")
    tokens, channels = key.shape[:-2], key.shape[-1]
    like_key = f"with {layout} = {tokens} as in key"
    require("beta", beta.shape[:-1] == tokens, f"[{layout}, H], {like_key}")
    heads = beta.shape[-1]
    gate = (*beta.shape, channels) if name == op.KIMI else beta.shape
    words = f"{layout}, H, K" if name == op.KIMI else f"{layout}, H"
    require("gate", inputs["gate"].shape == gate, f"[{words}] = {gate}")
    for each in (each for each in inputs if each not in ("gate", "beta")):
        x: jax.Array = inputs[each]
        require(each, x.shape[:-2] == tokens, f"[{layout}, heads, channels], {like_key}")
        count = x.shape[-2]
        if count != heads and (each == "d_out" or not 0 < count < heads or heads % count):
            relation = "equal" if each == "d_out" else "divide"
            raise ValueError(f"{each} must have heads that {relation} beta's {heads}, got {count}")
        require(each, each != "query" or x.shape[-1] == channels, f"as wide as key, {channels}")
        if x.dtype != key.dtype:
            raise TypeError(f"{each} must have the dtype of key, {key.dtype}, got {x.dtype}")
