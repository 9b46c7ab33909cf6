"""Connect a trained model to scripts, ASE, LAMMPS and torch-sim."""
