"""`samerun replay`: doing a past step again, and explaining it."""
