"""Training a stored run's steps again: up to a fork, or all of them."""
