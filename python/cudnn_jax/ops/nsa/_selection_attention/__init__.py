"""Attention in which each query sees a list of blocks of keys."""
