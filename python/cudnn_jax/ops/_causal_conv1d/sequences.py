"""Where the sequences of a packed row lie, as far as a window of taps can tell."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from cudnn_jax.ops._arrays import pick, shifted
from cudnn_jax.ops._runs import Runs


@dataclasses.dataclass(frozen=True)
class Sequences(Runs):
    reach: int
    """The number of earlier tokens that a window holds."""

    @functools.cached_property
    def positions(self) -> jax.Array:
        """Each token's in its sequence, up to `reach`."""
        positions = jnp.zeros_like(self.tokens)
        for lag in range(self.reach):
            positions += ((positions == lag) & shifted(self.continues, lag)).astype(jnp.int32)
        return positions

    @functools.cached_property
    def slots(self) -> jax.Array:
        """For a token whose window begins before its sequence, the state that it sees, or -1."""
        is_first_run = pick(self.first, self.state_ids) == self.tokens - self.positions
        return jnp.where(is_first_run, self.state_ids, -1)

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
