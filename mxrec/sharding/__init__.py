"""Spreads a table over several ranks or parameter servers, behind the interface of one store."""
