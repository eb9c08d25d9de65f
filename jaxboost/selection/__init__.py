"""Judging fits on held-out rows: metrics, cross-validation, and the automatic choice of settings."""
