"""Parts of their Triton kernels."""
