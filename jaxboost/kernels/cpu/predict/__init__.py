"""Running finished trees on new rows."""
