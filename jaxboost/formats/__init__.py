"""Models in files: our own format, and those of other libraries."""
