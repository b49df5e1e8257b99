"""Versioned SQLite databases and files."""
