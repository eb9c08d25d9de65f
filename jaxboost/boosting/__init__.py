"""Rounds of boosting, and the model they add up to."""
