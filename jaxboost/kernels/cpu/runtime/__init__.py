"""Compiling kernels, keeping their machine code, and running them. Nothing here knows about trees."""
