"""These are the built-in networks. mlip/core/registry.py lists them."""
