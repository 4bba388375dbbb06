"""The processes of one job: where each stands, how they talk, and how they stop together."""
