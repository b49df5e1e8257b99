"""Measures, kernel means and Bayesian quadrature."""
