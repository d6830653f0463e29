"""Zero-copy exchange with one torch, JAX or CuPy array."""
