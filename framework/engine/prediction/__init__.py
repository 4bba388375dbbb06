"""Writing what a model says of each sample."""
