"""Local, remote and streamed files, behind the same reads."""
