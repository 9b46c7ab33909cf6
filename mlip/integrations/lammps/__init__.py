"""Add `pair_style mlip` to a stock LAMMPS. Start reading at script.py."""
