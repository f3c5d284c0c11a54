"""Attention on cuDNN: the glue around its steps. The usual call needs none of it."""
