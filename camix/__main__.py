"""`python -m camix` is the `camix` command."""

from camix.cli import console

if __name__ == "__main__":
    raise SystemExit(console())
