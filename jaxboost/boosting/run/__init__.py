"""How the stages of a fit are compiled, cached and run. It holds no boosting mathematics."""
