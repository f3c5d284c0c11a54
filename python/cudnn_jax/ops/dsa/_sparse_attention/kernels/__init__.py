"""The kernels of sparse attention. A row is one query, with all its heads."""
