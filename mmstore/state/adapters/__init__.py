"""An adapter for each kind of stateful object."""
