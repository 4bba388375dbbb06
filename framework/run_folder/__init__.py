"""A run's files: their names, and reading and writing them. Nothing here imports torch."""
