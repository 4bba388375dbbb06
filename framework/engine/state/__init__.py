"""The parts of a run that a checkpoint holds. Each saves and loads itself."""
