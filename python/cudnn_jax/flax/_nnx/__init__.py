"""The NNX side of the layers: their arguments, parameters and state."""
