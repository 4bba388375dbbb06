"""Optimizers and learning-rate schedules, from the config and across a resume."""
