"""Grouped GEMM, alone and as a gated unit."""
