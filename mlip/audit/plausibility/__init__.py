"""Judge without a model whether labels can be in the units and signs that they were read in."""
