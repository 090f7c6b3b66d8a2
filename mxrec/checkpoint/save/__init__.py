"""Saves live tables, and the ordinary variables that go with them."""
