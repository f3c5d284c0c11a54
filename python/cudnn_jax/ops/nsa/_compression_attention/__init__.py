"""Attention over compressed keys."""
