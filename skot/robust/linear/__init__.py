"""Solvers for a linear model. This level holds the code common to all losses."""
