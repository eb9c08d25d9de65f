"""Summing gradient pairs by bin."""
