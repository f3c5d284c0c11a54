"""Attention on our kernels, which visit only the blocks of logits that a mask touches."""
