"""The `samerun` command, as a function."""

from framework.cli.main import main

__all__ = ["main"]
