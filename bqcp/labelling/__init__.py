"""The labelling loop that may stop at any time."""
