"""The output projection and its loss, with no array of logits."""
