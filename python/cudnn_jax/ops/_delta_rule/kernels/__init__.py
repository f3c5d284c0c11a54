"""The Triton functions."""
