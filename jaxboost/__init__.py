"""Gradient boosting in JAX: write the loss, and nothing else."""
