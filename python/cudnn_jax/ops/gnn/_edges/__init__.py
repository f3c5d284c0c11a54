"""The few operations on edges of which every op is made, in plain JAX and on kernels.

An op writes its formula once, for either. Arrays `[E, H]` have the order of the graph's positions.
"""
