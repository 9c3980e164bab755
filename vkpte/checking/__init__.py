"""Checks a newly exported file against the model that it came from."""
