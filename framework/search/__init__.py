"""Searching over configs: studies, hosted sweeps and population based training."""
