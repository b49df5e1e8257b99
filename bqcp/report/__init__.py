"""What tuning found, as numbers, text, plots and a page."""
