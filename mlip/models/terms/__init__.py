"""These are the terms whose sum is an atom's energy. `TERMS` in spec.py lists them."""
