"""`python -m pipeline.cli`, which is how torchrun starts the command."""

from pipeline.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
