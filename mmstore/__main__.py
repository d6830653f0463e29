"""`python -m mmstore`: the command line."""

from mmstore.cli import main

if __name__ == "__main__":
    main()
