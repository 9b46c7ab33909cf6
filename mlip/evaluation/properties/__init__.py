"""Compute the properties that a scientist would ask of a potential, with any ASE calculator."""
