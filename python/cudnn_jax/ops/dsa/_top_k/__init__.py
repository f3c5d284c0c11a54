"""The columns of the largest scores in each row."""
