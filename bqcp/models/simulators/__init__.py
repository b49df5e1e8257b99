"""Expensive Bayesian models: solve at a few posterior draws, and emulate the rest with a GP."""
