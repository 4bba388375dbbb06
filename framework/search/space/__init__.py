"""What a search may vary: parameters and their distributions."""
