"""Which point to try next, and which trial to stop early."""
