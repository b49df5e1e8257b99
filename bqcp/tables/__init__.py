"""Reading and typing tables, from files and from memory."""
