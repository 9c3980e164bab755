"""Rewrites of a decomposed graph that bring more of it within the runtime's reach."""
