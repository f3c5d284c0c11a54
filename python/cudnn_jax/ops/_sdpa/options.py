"""Attention's static options."""

import dataclasses

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import Frozen
from cudnn_jax.ops._sdpa.score_mod import ScoreMod

# From here down, float32 cannot hold a logit beside the bias.
_HIDING_BIAS = -(2.0**23)

NO_SEGMENT = -(2**31)
"""The `padding_segment_id` for a mask that compares ids, to which -1 is one like any other."""


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    keys_before: int | None
    """A query at position `i` sees keys `i - keys_before` to `i + keys_after`. None is no limit."""
    keys_after: int | None
    precision: Frozen
    bottom_right: bool = False
    """A sequence's last query has the position of its last key."""
    origin: tuple[int, int] = (0, 0)
    """The positions of the first query and the first key."""
    softcap: float | None = None
    score_mod: ScoreMod | None = None
    dropout_rate: float = 0.0
    padding_segment_id: int = -1
    max_segments: int | None = None
    block_size: int | None = None
    """Of block-sparse attention."""

    @property
    def band(self) -> tuple[int | None, int | None]:
        """`keys_before` and `keys_after` for indices into the arrays, which begin at `origin`."""
        shift = self.origin[0] - self.origin[1]
        return (
            None if self.keys_before is None else self.keys_before - shift,
            None if self.keys_after is None else self.keys_after + shift,
        )

    def replace(self, **changes: object) -> "Options":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def hides(bias: jax.Array) -> jax.Array:
    """Where a bias or a modified score stands for a mask, as -inf, `finfo.min` and -1e9 do."""
    return bias <= hiding_limit(bias.dtype)


def hiding_limit(dtype: jax.typing.DTypeLike) -> float:
    return max(float(jnp.finfo(dtype).min), _HIDING_BIAS)


def sum_to_shape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting from `shape`."""
    return x.sum([axis for axis, size in enumerate(shape) if size != x.shape[axis]], keepdims=True)
