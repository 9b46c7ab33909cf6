"""Convert frames once into memory-mapped arrays, and keep the folders that hold them."""
