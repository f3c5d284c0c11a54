"""How a layer reaches Flax's own code and state."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from cudnn_jax._primitive import config
from cudnn_jax._primitive.errors import fall_back, is_a_fallback
from cudnn_jax._primitive.explain import Choice, tell, types_of
from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.ops import _arguments as check


class State(NamedTuple):
    """A variable of either API."""

    get: Callable[[], jax.Array]
    set: Callable[[jax.Array], None]


def view(layer: Any, **attributes: Any) -> Any:
    """A layer that shares this one's state, but has these attributes."""
    other = object.__new__(type(layer))
    vars(other).update(vars(layer), **attributes)
    return other


def inherited(method: Any, **attributes: Any) -> Callable[..., Any]:
    """`super().__call__`, on a `view` of the layer.

    It is unwrapped, so that linen's interceptors and `capture_intermediates` see a single call.
    """
    return functools.partial(inspect.unwrap(method.__func__), view(method.__self__, **attributes))


def has_hook(layer: Any, name: str) -> bool:
    """Whether the user has replaced this function of `jax.lax`."""
    is_replaced = getattr(layer, name) not in (None, getattr(jax.lax, name))
    return is_replaced or getattr(layer, f"{name}_cls", None) is not None


def needs_flax(
    name: str, x: Any, implementation: config.Implementation | None, **features: bool
) -> bool:
    """Whether a feature in use needs Flax's own code. That counts as falling back."""
    used = [feature for feature, is_used in features.items() if is_used]
    if x.dtype.name not in check.REALS:
        used.append(x.dtype.name)
    if not used:
        return False
    settings, listed = config.current(implementation), ", ".join(used)
    if is_a_fallback(settings, on_gpu=jax.default_backend() == "gpu"):
        fall_back(settings, f"No kernel supports {name} with {listed}.")
    refusals = {"cudnn": f"it does not support {listed}"}
    tell(settings, Choice(name, "xla", types_of({"x": x}), ("out",), refusals, None, ()))
    return True


def activated(layer: Any, y: jax.Array) -> jax.Array:
    return ACTIVATIONS[check.activation("activation", layer.fused_activation)](y)


def names_of(
    module: str, own: Sequence[str], flax: Any
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`, by which it stands in for the whole of Flax's."""

    def get(name: str) -> Any:
        if name.startswith("_") or not hasattr(flax, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(flax, name)

    return get, lambda: [*{*own, *(name for name in dir(flax) if not name.startswith("_"))}]
