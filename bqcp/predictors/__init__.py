"""A model, a score and a threshold."""
