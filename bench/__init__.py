"""Benchmarks of mmstore beside its peers. Run `python -m bench --help`."""
