"""Read the output of DFT and quantum-chemistry codes, whose units and signs are beyond doubt."""
