"""These are the layers that the architectures are built from."""
