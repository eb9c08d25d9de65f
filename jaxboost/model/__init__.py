"""Trees and models as users hold them: building, reading and predicting."""
