"""Where a run gets its hardware: GPUs that are shared with others, forked processes, Slurm, Kubernetes and Ray."""
