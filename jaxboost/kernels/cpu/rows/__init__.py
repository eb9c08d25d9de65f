"""Tracking which rows are in which leaf."""
