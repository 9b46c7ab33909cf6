"""Read the output of ORCA."""
