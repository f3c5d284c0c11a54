"""Over which axes of a shard_map an array's type says that it varies."""

from collections.abc import Sequence
from typing import Any

import jax


def varying(x: Any) -> frozenset[str]:
    """The axes of shard_map along which `x` differs from shard to shard."""
    return jax.typeof(x).manual_axis_type.varying


def vary_over(x: Any, axes: frozenset[str]) -> Any:
    missing = axes - varying(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_together(operands: Sequence[Any]) -> list[Any]:
    everywhere = frozenset().union(*map(varying, operands))
    return [vary_over(x, everywhere) for x in operands]
