"""Attention over intervals of keys."""
