"""Constrained search on a surrogate that is integrated over θ."""
