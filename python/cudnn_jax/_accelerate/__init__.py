"""`accelerate`: finds our ops in a jaxpr, checks them, and swaps them in."""
