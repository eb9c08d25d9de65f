"""Losses: the `Loss` type, its derivatives, and the built-ins."""
