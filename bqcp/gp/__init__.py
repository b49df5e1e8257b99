"""The Gaussian process (GP) engine under quadrature, the search and the built-in models."""
