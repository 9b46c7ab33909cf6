"""The potential, its architectures and terms, and the model file."""
