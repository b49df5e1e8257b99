"""A model, a score and a calibrator. Start reading at `parts.py`, then `correction.py` and `split.py`."""
