"""Matrices as panels of rows, one row to a vector lane: the layout, regrouping into it, and reading from it."""
