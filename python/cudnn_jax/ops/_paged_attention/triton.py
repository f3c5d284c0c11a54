"""The cache's update as one launch, in place."""

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime.step import Kernel, Step, Tensor, Unsupported
from cudnn_jax.ops._paged_attention import tokens

_BLOCK = 1024
_DTYPES = ("bfloat16", "float16", "float32")


def update(arrays: Arrays, _: None, request: Request) -> Arrays:
    pools = ("pool",) if "pool" in arrays else ("key_pool", "value_pool")
    pages, page_size = arrays[pools[0]].shape[:2]
    if (dtype := arrays["key"].dtype.name) not in _DTYPES:
        raise Unsupported(f"it takes {', '.join(_DTYPES)}, not {dtype}")
    if pages * page_size >= 2**31:
        raise Unsupported("the pool has 2**31 slots or more")
    page, slot = tokens.destinations(arrays)
    buffers = {name: arrays[name] for name in ("key", "value", *pools)}
    buffers["rows"] = jnp.where((page >= 0) & (page < pages), page * page_size + slot, -1)

    (count, heads, key_width), value_width = arrays["key"].shape, arrays["value"].shape[2]
    aliases = {f"new_{name}": name for name in pools}
    kernel = Kernel(
        "cudnn_jax.ops._paged_attention.kernels",
        "write_tokens",
        ("key", "value", "rows", f"new_{pools[0]}", f"new_{pools[-1]}"),
        {
            "HEADS": heads,
            "KEY_WIDTH": key_width,
            "VALUE_WIDTH": value_width,
            "INTERLEAVED": "pool" in arrays,
            "BLOCK": _BLOCK,
        },
        (count, -(-heads * max(key_width, value_width) // _BLOCK), 1),
    )
    step = Step(
        tuple(Tensor.view(name, x.dtype.name, x.shape) for name, x in buffers.items()),
        tuple(Tensor.view(new, dtype, arrays[old].shape) for new, old in aliases.items()),
        kernel=kernel,
        aliases=aliases,
    )
    return request.launch(step, buffers)
