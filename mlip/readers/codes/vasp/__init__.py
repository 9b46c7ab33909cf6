"""Read the output of VASP."""
