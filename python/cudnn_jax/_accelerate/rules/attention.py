"""`softmax(logits of queries and keys) @ values`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax import ops
from cudnn_jax._accelerate import softmax, visibility
from cudnn_jax._accelerate.axes import Axes, among, are_the_same, flat, size_of, without
from cudnn_jax._accelerate.dtypes import common_dtype, highest_precision
from cudnn_jax._accelerate.sight import Sight
from cudnn_jax._accelerate.swaps import Match, NearMiss, Slot
from cudnn_jax._accelerate.terms import Term
from cudnn_jax.ops._sdpa.checks import scaled

_WIDEST_HEAD = 512


class Options(NamedTuple):
    scale: float
    softcap: float | None
    precision: jax.lax.Precision
    powers: tuple[float, ...]
    sight: Sight


def find(root: Term) -> Match | None:
    number, factors = root.factors(lambda term: term.op in ("mul", "div", "integer_pow"))
    products = [term for term, power in factors if term.op == "dot_general" and power == 1]
    divisors = [each for each in factors if each[1] == -1 and softmax.total(each[0])]
    if number != 1 or len(products) != 1 or len(factors) != 1 + len(divisors):
        return None
    (mix,) = products
    for weights, value in (mix.operands, mix.operands[::-1]):
        exponents = [term.operands[0] for term in weights.sources("exp")]
        if not any(y.comes_from("dot_general") for y in exponents):
            continue
        zeroed = softmax.selection(weights)
        zeroed = zeroed if zeroed and zeroed[1].fill == 0 else None
        number, factors = (zeroed[0] if zeroed else weights).factors()
        if number == 1 and (found := softmax.weights(factors + divisors)):
            if not are_the_same(found[1], mix.reduced):
                raise NearMiss("its softmax is not over the axis that the values are summed along")
            return _match(root, mix, weights, value, found[0], zeroed and zeroed[1])
        if any(map(softmax.total, weights.sources("reduce_sum"))) and not divisors:
            raise NearMiss("its weights change after the softmax, as under dropout")
    return None


def _match(
    root: Term,
    mix: Term,
    weights: Term,
    value: Term,
    scores: Term,
    zeroed: softmax.Selection | None,
) -> Match:
    logits = softmax.logits(scores)
    keys, width = mix.reduced, logits.product.reduced
    query, key = sorted(logits.product.operands, key=lambda x: bool(among(x.axes, keys)))
    columns = without(flat(*value.index), *weights.index)
    if among(query.axes, keys) or among(logits.product.axes, columns):
        raise NearMiss("its softmax is not over the keys")
    needed = (query, width), (key, [*width, *keys]), (value, [*keys, *columns])
    if any(without(own, x.axes) for x, own in needed):
        raise NearMiss("its keys or values repeat along their length or their width")
    if max(size_of(width), size_of(columns)) > _WIDEST_HEAD:
        raise NearMiss(f"its heads are wider than {_WIDEST_HEAD}")
    if without(value.axes, key.axes, columns):
        raise NearMiss("its values have a batch that its keys lack, as in a mixture of experts")
    if logits.cut:
        raise NearMiss("its logits are sliced")
    if any(among(term.axes, keys) for term, _ in logits.factors):
        raise NearMiss("its logits have a factor that differs from key to key")

    rows = without(flat(*weights.index), keys)
    batch, queries, key_heads, group = _roles(rows, query, key, [*key.axes, *value.axes])
    heads = [*key_heads, *group]
    sight, hiding, facts = visibility.read(logits, zeroed, batch, heads, queries, keys)
    dtype = common_dtype(query, key, value, weights)
    precision = highest_precision(dtype, logits.product, mix)
    operands = {
        "query": Slot(query, (batch, queries, heads, width), dtype=dtype, is_full=True),
        "key": Slot(key, (batch, keys, key_heads, width), dtype=dtype, is_full=True),
        "value": Slot(value, (batch, keys, key_heads, columns), dtype=dtype, is_full=True),
        "factors": [Slot(term, (batch, queries, heads, ())) for term, _ in logits.factors],
        "hiding": hiding,
    }
    powers = tuple(power for _, power in logits.factors)
    features = [
        *sight.features(hiding, size_of(queries), size_of(keys)),
        *["softcap"] * bool(logits.softcap),
        *["grouped heads"] * bool(group and key_heads),
    ]
    return Match(
        _attend,
        Options(logits.scale, logits.softcap, precision, powers, sight),
        operands,
        [Slot(root, (batch, queries, heads, columns))],
        ", ".join(features),
        {logits.product.core.atom: "its logits or weights are used elsewhere"},
        facts,
    )


def _roles(rows: Axes, query: Term, key: Term, keyed: Axes) -> tuple[Axes, Axes, Axes, Axes]:
    """The batch, the queries, the heads of the keys, and the heads that share each of those.

    Any choice would be right. This one finds masks, and keeps usual shardings.
    """
    free = [run for dim in query.index if (run := without(among(dim, rows), keyed, *key.index))]
    queries = max(free, key=size_of, default=[])
    order = list(dict.fromkeys([*among(query.axes, rows), *flat(rows)]))
    shared = among(order, keyed)
    count = len(shared) - (len(shared) > 1 or bool(without(shared, query.index[0])))
    return shared[:count], queries, shared[count:], without(order, shared, queries)


def _attend(
    options: Options, _: Any, query: Any, key: Any, value: Any, factors: Sequence[Any], hiding: Any
) -> list[jax.Array]:
    for factor, power in zip(factors, options.powers, strict=True):
        query = scaled(query, factor.astype(jnp.float32) ** power)
    attend = functools.partial(
        ops.sdpa_forward_jax,
        scale=options.scale,
        softcap=options.softcap,
        precision=options.precision,
    )
    return [options.sight.attend(attend, query, key, value, **hiding)]
