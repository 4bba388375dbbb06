"""What a run measures and writes down: losses, metrics, the summary and predictions."""
