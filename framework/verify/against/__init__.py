"""`samerun verify --against`: whether today's code still computes what a run did. Start at `command.py`."""
