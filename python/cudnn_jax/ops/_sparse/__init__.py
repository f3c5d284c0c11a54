"""What the two families of sparse attention share."""
