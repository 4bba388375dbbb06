"""Training and evaluation batches as functions of position, and the built-in datasets."""
