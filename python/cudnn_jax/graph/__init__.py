"""From JAX functions to cuDNN graphs."""
