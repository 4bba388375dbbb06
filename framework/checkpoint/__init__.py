"""Checkpoint files: writing them whole, and reading them safely."""
