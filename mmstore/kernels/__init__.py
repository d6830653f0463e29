"""The repack planner and its executors."""
