"""Readers of data sets: built-in images, `.npz` files and tables."""
