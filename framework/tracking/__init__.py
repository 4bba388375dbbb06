"""Telling people and files how a run is going."""
