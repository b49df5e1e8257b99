"""Thresholds, risk control, scores, sets and diagnostics, free of torch."""
