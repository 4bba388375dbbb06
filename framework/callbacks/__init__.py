"""Behaviour that can be added to any trainer: the base class, and those that a config can name."""
