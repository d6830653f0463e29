"""Memory on NVIDIA GPUs, and the pipelines to and from it. Imported only once a GPU is named."""
