"""One walk over the user's objects, to find what has changed in them, to save that, and to put it back."""
