"""The short depthwise convolution of state-space and linear-attention layers."""
