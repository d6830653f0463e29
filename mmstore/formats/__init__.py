"""Foreign file formats, one to a module."""
