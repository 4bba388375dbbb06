"""Samerun against a hand-written loop, Lightning and Accelerate. Run `python -m tools.benchmark --help`."""
