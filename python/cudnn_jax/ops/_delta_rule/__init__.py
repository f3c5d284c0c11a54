"""Kimi delta attention and the gated delta net: one recurrence, with two kinds of gate."""
