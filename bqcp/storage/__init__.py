"""Versioned SQLite databases and files."""


# The files in a predictor's folder. The command line's help imports this, so it loads nothing.

PREDICTOR, REPORT, STUDY, STREAM = "predictor.npz", "report.html", "study.sqlite", "stream.sqlite"
