"""The public `Tensor`, and any array as a source or a destination."""
