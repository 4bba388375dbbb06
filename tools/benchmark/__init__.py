"""Samerun against a hand-written loop, Lightning, Accelerate and Ignite. Run `python -m tools.benchmark --help`."""
