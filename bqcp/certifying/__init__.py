"""Certify the cheapest setting of a pipeline. Start at `certify.py`; `testing.py` gives the guarantee."""
