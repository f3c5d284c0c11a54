"""The JAX between an op's steps, compiled to kernels of ours, for callers that have no XLA.

An array is a rule for its elements until a step or the caller needs it in memory. So a chain of
elementwise and rearranging primitives becomes one kernel.
"""
