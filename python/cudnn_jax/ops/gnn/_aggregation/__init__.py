"""The sum, mean, maximum or minimum over the edges into each node."""
