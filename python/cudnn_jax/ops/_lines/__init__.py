"""A user's function of single numbers, as lines that a kernel unrolls."""
