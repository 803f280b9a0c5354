"""`python -m attnproc`."""

from attnproc.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
