"""Is this still the run that was asked for? Checks of the trainer, the data, the numbers and each resume."""
