"""From a user's table to binned rows."""
