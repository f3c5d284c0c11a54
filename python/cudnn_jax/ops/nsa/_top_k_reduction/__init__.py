"""From the weights of compressed keys to the blocks that a query selects."""
