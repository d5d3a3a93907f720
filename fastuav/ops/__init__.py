"""Functions with a Triton kernel and a PyTorch path."""
