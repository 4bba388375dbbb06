"""Running a study's trials: of a config, of a function, or for a hosted sweep."""
