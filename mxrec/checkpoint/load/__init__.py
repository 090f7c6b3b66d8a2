"""Loads stored tables into live ones."""
