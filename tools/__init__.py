"""Programs for working on Samerun, and main.py, which runs a config."""
