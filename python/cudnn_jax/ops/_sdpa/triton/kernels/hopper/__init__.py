"""Attention on Hopper, in Gluon, for 16-bit heads of up to 128.

A program stays on its processor, and draws jobs of 128 tokens from a counter. One warp copies tiles
into shared memory, and two warpgroups each hold half of a job's tokens.
"""
