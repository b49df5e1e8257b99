"""Certify the cheapest setting of a pipeline: search on some rows, freeze a path, and test it on the others.

Start at `certify.py`. Its steps are `allocation.py`, `search.py`, `path.py` and `testing.py`. Every call of
the user's pipeline goes through `calls.py`.
"""
