"""Where bytes are: on the heap, in a mapped file, still to be decoded, or on a GPU."""
