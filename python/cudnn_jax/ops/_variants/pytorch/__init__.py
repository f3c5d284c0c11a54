"""The PyTorch variant of an op. Only its first call imports this.

Each op is an operator that takes the call's tensors, and a key to the rest. So torch.compile sees
one node, and gives each shape a program of its own, as it has plans of its own.
"""
