"""The schedule, the kernels for any GPU, and those for Hopper."""
