"""Read the output of ABACUS."""
