"""Compiled constraints: pytrees whose methods are pure functions of arrays."""
