"""How a user describes a study: in a file, or from Python."""
