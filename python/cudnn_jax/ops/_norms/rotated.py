"""An RMS norm that prepares its result for 4-bit quantization."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax._primitive.sharding import explicit_sharding, shard_size
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._arrays import largest_magnitude
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._norms import arguments
from cudnn_jax.ops._norms.api import NormGradients
from cudnn_jax.ops._norms.definition import ROTATION_SIZE

_ENOUGH_RUNS = 148  # cudnn-frontend's default keeps at least this many, and we give its shapes.


@result
class RotatedOutput:
    out: jax.Array
    amax: jax.Array
    """`[..., M / rows_per_cta]`, in float32: the largest magnitude of each run of rows, before
    rounding. It has no gradient."""


def rmsnorm_rht_amax_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    rows_per_cta: int | None = None,
    return_residual: bool = False,
    checkpoint_name: str = "rmsnorm_rht_amax",
    implementation: Implementation | None = None,
) -> Any:
    """An RMS norm, a Hadamard transform of each run of 16 columns, and the largest magnitudes.

        out = (x / sqrt(mean(x ** 2) + epsilon) * weight) @ H / 4    # H[i, j] = +-1, 16 x 16

    `H[i, j]` is -1 where `i & j` has an odd number of bits. There are no random signs.

    >>> result = ops.rmsnorm_rht_amax_forward_jax(jnp.ones((2, 16), jnp.bfloat16))
    >>> result.out[0, :3].tolist(), result.amax.shape
    ([4.0, 0.0, 0.0], (1,))

    Args:
      x: `[..., M, N]`, with `N` a multiple of 16.
      weight: `[N]`.
      rows_per_cta: how many rows share an entry of `amax`. It divides `M`. By default it is the
        largest of 8, 4 and 2 that leaves 148 entries; else 2, or 1 if `M` is odd.

    Returns:
      An object with `out` and `amax`. The other arguments are as in `layer_norm_forward_jax`.
    """
    call, run = _parse(x, weight, epsilon=epsilon, rows_per_cta=rows_per_cta)
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual, ["amax"])
    out = RotatedOutput(outputs["out"], _over_runs(outputs["amax"], run))
    return (out, saved) if return_residual else out


def rmsnorm_rht_amax_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> NormGradients:
    """The gradients of `rmsnorm_rht_amax_forward_jax`: an RMS norm's, of `d_out @ H / 4`.

    >>> x = jnp.ones((2, 16))
    >>> out, saved = ops.rmsnorm_rht_amax_forward_jax(x, return_residual=True)
    >>> ops.rmsnorm_rht_amax_backward_jax(out, out, saved, x).x.shape
    (2, 16)
    """
    call, _ = for_backward(_parse, x, weight, **options)
    return NormGradients(**call.backward(d_out, out, saved, implementation))


def _over_runs(amax: jax.Array, run: int) -> jax.Array:
    *lead, rows, _ = amax.shape
    if (sharding := explicit_sharding(amax)) and shard_size(amax, -2) % run:
        spec = jax.sharding.PartitionSpec(*sharding.spec[: len(lead)])
        amax = jax.sharding.reshard(amax, sharding.update(spec=spec))
    return largest_magnitude(amax.reshape(*lead, rows // run, run), -1)


def _parse(
    x: Any, weight: Any, *, epsilon: Any = 1e-5, rows_per_cta: Any = None
) -> tuple[Bound, int]:
    x = check.real("x", x)
    if x.ndim < 2 or x.shape[-1] % ROTATION_SIZE:
        raise ValueError(f"x must be [..., M, N] with N a multiple of 16, got shape {x.shape}")
    rows = x.shape[-2]
    if rows_per_cta is None:
        if jax.export.is_symbolic_dim(rows):
            raise ValueError("rows_per_cta must be given, since the number of rows is symbolic")
        fitting = (run for run in (8, 4) if rows % run == 0 and rows // run >= _ENOUGH_RUNS)
        rows_per_cta = next(fitting, 1 if rows % 2 else 2)
    if rows % check.integer("rows_per_cta", rows_per_cta, 1):
        raise ValueError(f"rows_per_cta must divide the {rows} rows of x, got {rows_per_cta}")
    call = arguments.parse(
        "rmsnorm_rht_amax", x, weight, None, implementation=None, epsilon=epsilon
    )
    return call, int(rows_per_cta)
