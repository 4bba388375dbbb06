"""Undoing what the user's code has changed during work that is no step of the run."""
