"""Runs a trainer. The loop is in loop.py."""
