"""Spreading a step over processes: the model, its gradients and its buffers."""
