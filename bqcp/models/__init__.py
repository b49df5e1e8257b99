"""Pyro, GPyTorch and scikit-learn behind one predictive interface."""
