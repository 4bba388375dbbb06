"""What happens when? The loop, the step, evaluation and prediction."""
