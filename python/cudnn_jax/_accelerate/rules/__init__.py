"""The patterns. Each rule is shown the result of an equation, and gives a match, or None."""

from collections.abc import Callable
from typing import NamedTuple

from cudnn_jax._accelerate.rules import attention, epilogues, loss, norms, pooling, ragged_dot
from cudnn_jax._accelerate.swaps import Match, Swap
from cudnn_jax._accelerate.terms import Term


class Rule(NamedTuple):
    name: str
    find: Callable[[Term], Match | Swap | None]
    """Raises `NearMiss`."""
    triggers: tuple[str, ...]
    """The primitives at which it may begin."""


RULES = (
    Rule("attention", attention.find, ("dot_general", "div", "mul")),
    Rule("cross-entropy", loss.find, ("gather", "reduce_sum")),
    Rule("norm", norms.find, ("convert_element_type", "add", "mul", "div")),
    Rule("ragged_dot", ragged_dot.find, ("ragged_dot_general",)),
    Rule("max pooling", pooling.find, ("reduce_window_max",)),
    Rule("epilogue", epilogues.find, ("dot_general", "conv_general_dilated")),
)
"""In order: an earlier one takes its pieces first."""

SIGNS = {
    "dot_general",
    "reduce_sum",
    "ragged_dot_general",
    "reduce_window_max",
    "conv_general_dilated",
}
"""Every pattern holds one of these."""
