"""The built-in networks. mlip/registry.py lists them."""
