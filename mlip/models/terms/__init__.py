"""The terms whose sum is an atom's energy."""
