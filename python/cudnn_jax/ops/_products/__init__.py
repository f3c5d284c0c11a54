"""What convolution, matmul and the gated matmul share: a product, and an epilogue."""
