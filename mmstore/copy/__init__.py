"""Planning copies, and running them."""
