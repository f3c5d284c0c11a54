"""A call's arguments or results, as its arrays and a hashable outline of the rest.

It is plain Python, and not JAX's pytrees, so that torch.compile can trace it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Outline = Any
"""None for an array. Anything else is a tuple, of a kind and what such a thing holds."""
_SIMPLE = frozenset({bool, int, float, str, type(None)})


def split(x: Any, is_array: Callable[[Any], bool], arrays: list[Any]) -> Outline:
    """Adds to `arrays`."""
    kind = type(x)
    if kind in _SIMPLE:
        return "value", kind, x
    if kind is tuple or kind is list:
        return "items", kind, tuple([split(each, is_array, arrays) for each in x])
    if kind is not dict and is_array(x):
        arrays.append(x)
        return None
    if kind is dict:
        return "fields", kind, tuple([(n, split(x[n], is_array, arrays)) for n in x])
    if names := _field_names(x):
        return "fields", kind, tuple([(n, split(getattr(x, n), is_array, arrays)) for n in names])
    if isinstance(x, np.ndarray | jax.Array):
        return "foreign", kind, None
    return "value", kind, x


def _field_names(x: Any) -> Any:
    """Of a dataclass, or of a pytree with slots."""
    if hasattr(type(x), "tree_unflatten"):
        return getattr(type(x), "__slots__", ())
    return () if callable(x) else getattr(type(x), "__dataclass_fields__", ())


def join(
    outline: Outline, arrays: Iterator[Any], convert: Callable[[Any], Any] | None = None
) -> Any:
    """The inverse of `split`. It can `convert` the other values."""
    if outline is None:
        return next(arrays)
    form, kind, contents = outline
    if form == "items":
        return kind([join(each, arrays, convert) for each in contents])
    if form == "value":
        return convert(contents) if convert else contents
    fields = {name: join(each, arrays, convert) for name, each in contents}
    if kind is dict or hasattr(kind, "__dataclass_fields__"):
        return kind(**fields)
    made = object.__new__(kind)
    for name, value in fields.items():
        setattr(made, name, value)
    return made


@functools.lru_cache(1024)
def count(outline: Outline) -> int:
    """Of its arrays."""
    return sum(leaf is None for _, leaf in leaves(outline, ""))


@functools.lru_cache(1024)
def check_order(written: Outline, found: Outline) -> None:
    """Results are taken in order, so any that have names must have those that were `found`."""
    given, wanted = ([n for n, x in leaves(y, "results") if x is None] for y in (written, found))
    if len(given) == len(wanted) and any("." in name for name in given) and given != wanted:
        raise ValueError(f"results must hold {', '.join(wanted)}, got {', '.join(given)}")


def leaves(outline: Outline, name: str) -> Iterator[tuple[str, Outline]]:
    """The arrays and other values, each with its name for an error."""
    if outline is None or outline[0] not in ("items", "fields"):
        yield name, outline
    elif outline[0] == "items":
        for number, each in enumerate(outline[2]):
            yield from leaves(each, f"{name}[{number}]")
    else:
        for field, each in outline[2]:
            yield from leaves(
                each, name if field.startswith("_") else f"{name}.{field}".lstrip(".")
            )


@functools.cache
def dtype_name(dtype: Any) -> str:
    """Of JAX's, NumPy's or PyTorch's. Raises `TypeError`."""
    found = jnp.dtype(str(dtype).removeprefix("torch.") if is_of_torch(dtype) else dtype)
    if dtype is None or not (jnp.issubdtype(found, jnp.number) or found.name == "bool"):
        raise TypeError(f"{dtype} is no dtype of numbers")
    return found.name


def is_of_torch(value: Any) -> bool:
    """Whether it is one of its dtypes."""
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")
