"""Attention over a sequence that is sharded along a mesh axis. It is composed of `sdpa` calls."""
