"""The linen side of the layers: their fields, parameters and state."""
