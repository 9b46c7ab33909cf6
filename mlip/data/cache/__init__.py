"""Frames converted once into memory-mapped arrays, and views of them."""
