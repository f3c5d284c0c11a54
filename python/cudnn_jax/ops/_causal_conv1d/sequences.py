"""Where the sequences of a packed row lie, as far as a window of taps can tell."""

import dataclasses
import functools

import jax
import jax.numpy as jnp


def shifted(x: jax.Array, lag: int, fill: int = 0) -> jax.Array:
    """`x[:, t - lag]`."""
    pads = [(0, 0), (lag, 0)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, pads, constant_values=fill)[:, : x.shape[1]]


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[b, index[b, ...]]`, with zeros for an index outside."""
    gather = jax.vmap(
        lambda x, i: x.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    )
    return gather(x, index) if x.shape[1] else jnp.zeros(index.shape + x.shape[2:], x.dtype)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A sequence is a run of equal ids. State `s` belongs to the id `s`: it precedes the first run
    of that id, and is what the last run leaves."""

    ids: jax.Array
    is_padding: jax.Array
    reach: int
    """The number of earlier tokens that a window holds."""
    states: int

    @functools.cached_property
    def tokens(self) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, self.ids.shape, 1)

    @functools.cached_property
    def continues(self) -> jax.Array:
        return (self.ids == shifted(self.ids, 1)) & (self.tokens > 0)

    @functools.cached_property
    def positions(self) -> jax.Array:
        """Each token's in its sequence, up to `reach`."""
        positions = jnp.zeros_like(self.tokens)
        for lag in range(self.reach):
            positions += ((positions == lag) & shifted(self.continues, lag)).astype(jnp.int32)
        return positions

    @functools.cached_property
    def first(self) -> jax.Array:
        """The first token of each state, `[B, S]`. It is past the end if there is none."""
        return self._extreme("min", self.ids.shape[1])

    @functools.cached_property
    def last(self) -> jax.Array:
        """The last token of each state, or -1."""
        return self._extreme("max", -1)

    @functools.cached_property
    def slots(self) -> jax.Array:
        """For a token whose window begins before its sequence, the state that it sees, or -1."""
        is_first_run = pick(self.first, self._state_ids) == self.tokens - self.positions
        return jnp.where(is_first_run, self._state_ids, -1)

    @functools.cached_property
    def _state_ids(self) -> jax.Array:
        has_state = (self.ids >= 0) & (self.ids < self.states) & ~self.is_padding
        return jnp.where(has_state, self.ids, -1).astype(jnp.int32)

    def heads(self) -> jax.Array:
        """The tokens that see each initial state, `[B, S, reach]`, or -1."""
        offsets = jnp.arange(self.reach)[None, None]
        tokens = self.first[..., None] + offsets
        belongs = (pick(self.positions, tokens) == offsets) & (tokens < self.ids.shape[1])
        return jnp.where(belongs, tokens, -1)

    def tails(self) -> tuple[jax.Array, jax.Array]:
        """The token and the entry of the initial state that each entry of a final one copies.

        Both are `[B, S, reach]`, and are -1 where they are not the source.
        """
        is_used = self.last >= 0
        length = jnp.where(is_used, pick(self.positions, self.last) + 1, 0)[..., None]
        has_state = (~is_used | (pick(self.slots, self.last) >= 0))[..., None]
        entries = jnp.arange(self.reach)[None, None]
        is_token = entries + length >= self.reach
        tokens = jnp.where(is_token, self.last[..., None] + entries - (self.reach - 1), -1)
        return tokens, jnp.where(~is_token & has_state, entries + length, -1)

    def _extreme(self, kind: str, none: int) -> jax.Array:
        def one_row(ids: jax.Array, tokens: jax.Array) -> jax.Array:
            scatter = getattr(jnp.full(self.states, none, jnp.int32).at[ids], kind)
            return scatter(tokens, mode="drop", wrap_negative_indices=False)

        return jax.vmap(one_row)(self._state_ids, self.tokens)
