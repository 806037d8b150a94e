"""`python -m camix` is the `camix` command."""

from camix.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
