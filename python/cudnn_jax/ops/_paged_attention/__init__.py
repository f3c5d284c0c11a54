"""Attention over a paged cache of keys and values, and writing to that cache."""
