"""Showing a search: its table, its progress and its charts."""
