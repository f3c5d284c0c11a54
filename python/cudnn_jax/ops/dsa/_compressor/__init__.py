"""Blocks of tokens, each pooled into one entry."""
