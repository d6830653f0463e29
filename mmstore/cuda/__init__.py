"""The CUDA calls that mmstore makes, through CuPy or through torch."""
