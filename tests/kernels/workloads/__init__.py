"""One module for each op. Its `run()` calls the op, forward and backward, on meta tensors of training size."""
