"""Small array operations, each with a plain JAX specification and tuned twins."""
