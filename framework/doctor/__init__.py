"""`samerun doctor`: proving a machine or a cluster before a run depends on it."""
