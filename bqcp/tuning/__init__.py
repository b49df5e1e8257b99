"""The workflow from a model to tuned, guaranteed sets."""
