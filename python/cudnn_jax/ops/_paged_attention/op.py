"""The declarations. Only heads are parallel: any sequence may use any page."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._paged_attention import cudnn, definition, triton

_POOLS = {"key_pool": "p z n h", "value_pool": "p z n v", "pool": "p z n c h"}
_ADDRESSES = {"page_table": "b m", "key_lengths": "b", "query_offsets": "o"}

PAGED_ATTENTION = Op(
    name="paged_attention",
    inputs={"query": "t n h", **_POOLS, **_ADDRESSES, "sinks": "n"},
    outputs={"out": "t n v", "lse": "t n"},
    residuals=frozenset({"lse"}),
    parallel=("n",),
    forward=Pass(definition.forward, {"cudnn": cudnn.forward}),
    backward=None,
)

KV_CACHE_UPDATE = Op(
    name="kv_cache_update",
    inputs={**_POOLS, "key": "t n h", "value": "t n v", **_ADDRESSES},
    outputs={f"new_{name}": dims for name, dims in _POOLS.items()},
    parallel=("n",),
    forward=Pass(definition.update, {"triton": triton.update}),
    backward=None,
)
