"""Python objects to `Contents` and back."""
