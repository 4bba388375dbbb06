"""The project's code as part of a run: what was imported, its record in the run's folder, and frozen copies."""
