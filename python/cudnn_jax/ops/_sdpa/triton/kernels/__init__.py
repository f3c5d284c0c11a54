"""What runs on the GPU. Only these modules import Triton."""
