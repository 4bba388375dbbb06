"""Running the model over the evaluation splits."""
