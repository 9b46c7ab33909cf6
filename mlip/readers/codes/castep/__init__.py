"""Read the output of CASTEP."""
