"""`pair_style mlip` in a stock LAMMPS. Start reading at script.py."""
