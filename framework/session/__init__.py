"""A launch's hold on its run folder, and where in the run it starts."""
