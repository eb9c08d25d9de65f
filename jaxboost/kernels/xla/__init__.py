"""Plain JAX: the specification of every kernel, and the backend that runs anywhere."""
