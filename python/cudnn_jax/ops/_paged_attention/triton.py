"""The cache's update as one launch, in place."""

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import FLOATS, Unsupported
from cudnn_jax.ops._paged_attention import tokens

_BLOCK = 1024


def update(arrays: Arrays, _: None, request: Request) -> Arrays:
    pools = ("pool",) if "pool" in arrays else ("key_pool", "value_pool")
    pages, page_size = arrays[pools[0]].shape[:2]
    if (dtype := arrays["key"].dtype.name) not in FLOATS:
        raise Unsupported(f"it takes {', '.join(FLOATS)}, not {dtype}")
    if pages * page_size >= 2**31:
        raise Unsupported("the pool has 2**31 slots or more")
    page, slot = tokens.destinations(arrays)
    buffers = {name: arrays[name] for name in ("key", "value", *pools)}
    buffers["rows"] = jnp.where((page >= 0) & (page < pages), page * page_size + slot, -1)

    (count, heads, key_width), value_width = arrays["key"].shape, arrays["value"].shape[2]
    aliases = {f"new_{name}": name for name in pools}
    return request.run(
        "cudnn_jax.ops._paged_attention.kernels:write_tokens",
        buffers,
        {new: arrays[old] for new, old in aliases.items()},
        (count, kernels.blocks(heads * max(key_width, value_width), _BLOCK)),
        aliases=aliases,
        HEADS=heads,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK=_BLOCK,
    )
