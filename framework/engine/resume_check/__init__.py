"""Proving, at each resume, that the run is the one that was stopped."""
