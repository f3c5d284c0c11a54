"""The Triton kernels. Logits are in units of log(2)."""
