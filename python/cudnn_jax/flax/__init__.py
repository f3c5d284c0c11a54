"""Flax integration: `cudnn_jax.flax.linen` and `cudnn_jax.flax.nnx`. Needs the `flax` extra."""

try:
    from cudnn_jax.flax import linen, nnx
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "flax":
        raise
    raise ModuleNotFoundError(
        "cudnn_jax.flax needs Flax: pip install 'cudnn-jax[flax]'", name=error.name
    ) from None

__all__ = ["linen", "nnx"]
