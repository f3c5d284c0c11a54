"""Checks of the norms' arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive import config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._norms import op
from cudnn_jax.ops._norms.definition import Options, as_given

Axes = int | Sequence[int]
_PER_ROW = ("layer_norm", "rms_norm", "rmsnorm_rht_amax")


class Shared(TypedDict, total=False):
    """The options that every norm takes. `layer_norm_forward_jax` describes them."""

    zero_centered_weight: bool
    pre_add: ArrayLike | None
    gate: ArrayLike | None
    gate_activation: str | None
    skip: ArrayLike | None
    activation: str | None
    out_dtype: DTypeLike | None
    return_residual: bool
    checkpoint_name: str
    implementation: Implementation | None


def parse(
    name: str,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    implementation: Implementation | None,
    epsilon: Any = 1e-6,
    axes: Any = None,
    zero_centered_weight: Any = False,
    pre_add: Any = None,
    gate: Any = None,
    gate_activation: Any = "silu",
    skip: Any = None,
    activation: Any = None,
    out_dtype: Any = None,
    **own: Any,
) -> Bound:
    x = check.real("x", x)
    reduced = _axes(name, axes, x)
    inputs = {"x": x, **{n: _like(n, each, x) for n, each in _given(pre_add, gate, skip)}}
    has_channels_last = (x.ndim - 1 in reduced) == (name in _PER_ROW)
    for label, parameter in (("weight", weight), ("bias", bias)):
        inputs[label] = _parameter(label, parameter, x, has_channels_last)
    offset = float(check.flag("zero_centered_weight", zero_centered_weight))
    gating = check.activation("gate_activation", gate_activation)
    fields = _OWN_OPTIONS.get(name, _nothing)(x, reduced, **own)
    inputs |= fields.pop("inputs", {})
    options = Options(
        axes=tuple(axis + 1 for axis in reduced),
        epsilon=check.positive("epsilon", epsilon),
        out_dtype=check.dtype(
            "out_dtype", x.dtype if out_dtype is None else out_dtype, check.REALS
        ),
        is_centered=not name.startswith("rms"),
        weight_offset=0.0 if weight is None else offset,
        gating="identity" if gate is None else gating,
        activation=check.activation("activation", activation),
        is_rotated=name == "rmsnorm_rht_amax",
        **fields,
    )
    if spans_lanes(options):
        inputs |= as_given(summands(inputs), options)
    is_whole = name in _PER_ROW or _is_for_cudnn(name, inputs, options, implementation)
    declared = (op.whole if is_whole else op.staged)(name, x.ndim + 1, options.axes)
    return Bound(declared, inputs, options)


def spans_lanes(options: Options) -> bool:
    """JAX may trace a custom rule after vmap has ended, and its axis is unknown by then. So plain
    JAX computes such statistics, and the op takes them as inputs."""
    return not set(options.axis_names) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def summands(inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
    return {name: inputs[name] for name in ("x", "pre_add") if name in inputs}


def _is_for_cudnn(
    name: str, inputs: dict[str, Any], options: Options, implementation: Implementation | None
) -> bool:
    is_offered = name != "group_norm" and "given_mean" not in inputs and not options.axis_names
    if implementation == "cudnn" and not is_offered:
        raise UnsupportedError(
            f"cuDNN cannot run this {name}: it has no groups, axis_name or use_running_average. "
            'Pass implementation="triton", or None.'
        )
    return is_offered and config.current(implementation).implementation == "cudnn"


def _axes(name: str, axes: Any, x: jax.Array) -> tuple[int, ...]:
    least = {"batch_norm": 2, "group_norm": 2, "instance_norm": 3}.get(name, 1)
    if axes is None:
        if x.ndim < least:
            raise ValueError(f"x must have at least {least} dimensions, got shape {x.shape}")
        first = 0 if name == "batch_norm" else 1
        return (x.ndim - 1,) if name in _PER_ROW else tuple(range(first, x.ndim - 1))
    listed = [check.integer("axes", a, -(2**31)) for a in _as_tuple(axes)]
    reduced = sorted({axis % x.ndim for axis in listed if -x.ndim <= axis < x.ndim})
    if len(reduced) != len(listed) or not (reduced or name == "group_norm") or not x.ndim:
        raise ValueError(f"axes must be distinct axes of x, of shape {x.shape}, got {axes!r}")
    if name == "group_norm" and x.ndim - 1 in reduced:
        raise ValueError(f"axes may not hold the last, which the groups divide, got {axes!r}")
    return tuple(reduced)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def _given(pre_add: Any, gate: Any, skip: Any) -> list[tuple[str, Any]]:
    named = {"pre_add": pre_add, "gate": gate, "skip": skip}
    return [(name, each) for name, each in named.items() if each is not None]


def _like(name: str, given: Any, x: jax.Array) -> Any:
    given = check.real(name, given)
    return check.shaped(name, given, x.shape, "x")


def _parameter(name: str, given: Any, x: jax.Array, has_channels_last: bool) -> Any:
    if given is None:
        return None
    given = check.array(name, given)
    if not has_channels_last and 0 < given.ndim < x.ndim and given.shape[-1] != 1:
        raise ValueError(
            f"{name} must have the rank of x, {x.ndim}, since with these axes the last does not "
            f"hold the channels; got shape {given.shape}"
        )
    return check.term(name, given.astype(wide_dtype(x)) if given.weak_type else given, x.shape, "x")


def _nothing(x: jax.Array, axes: tuple[int, ...], **unknown: Any) -> dict[str, Any]:
    check.no_others(unknown)
    return {}


def _groups(
    x: jax.Array, axes: tuple[int, ...], num_groups: Any = 32, **unknown: Any
) -> dict[str, Any]:
    groups = check.integer("num_groups", num_groups, 1)
    if x.shape[-1] % groups:
        raise ValueError(f"num_groups must divide the {x.shape[-1]} channels, got {num_groups}")
    return _nothing(x, axes, **unknown) | {"groups": groups}


def _batch(
    x: jax.Array,
    axes: tuple[int, ...],
    running_mean: Any = None,
    running_variance: Any = None,
    use_running_average: Any = False,
    momentum: Any = 0.99,
    axis_name: Any = None,
    **unknown: Any,
) -> dict[str, Any]:
    _nothing(x, axes, **unknown)
    if not 0 <= check.number("momentum", momentum) <= 1:
        raise ValueError(f"momentum must be from 0 to 1, got {momentum!r}")
    is_inference = check.flag("use_running_average", use_running_average)
    running = {"mean": running_mean, "variance": running_variance}
    inputs = {}
    if is_inference or any(each is not None for each in running.values()):
        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
        for name, each in running.items():
            if each is None:
                needs = "use_running_average" if is_inference else "the other running statistic"
                raise ValueError(f"running_{name} must be given with {needs}")
            each = check.real(f"running_{name}", each)
            each = check.shaped(f"running_{name}", each, shape, "x without its axes")
            each = jax.lax.stop_gradient(each).astype(wide_dtype(x))
            inputs[f"given_{name}"] = jnp.expand_dims(each, axes)
    names = () if axis_name is None else _as_tuple(axis_name)
    if not all(isinstance(each, Hashable) for each in names):
        raise TypeError(f"axis_name must be a name or a tuple of names, got {axis_name!r}")
    if is_inference:
        return {"inputs": inputs}
    check.axis_size(names)
    return {"axis_names": names}


_OWN_OPTIONS: dict[str, Any] = {"batch_norm": _batch, "group_norm": _groups}
