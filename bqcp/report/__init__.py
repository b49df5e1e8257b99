"""What a workflow found. `builder.py` measures it, `report.py` holds and prints it, `page.py` draws it."""
