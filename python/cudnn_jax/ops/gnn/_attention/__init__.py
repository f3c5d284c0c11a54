"""Three attentions over the edges into each node. They differ in their logits."""
