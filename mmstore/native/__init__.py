"""The native file: roots, records, commits, free space and snapshots."""
