"""This package holds the potential, its architectures and terms, and the model file. Start reading at spec.py."""
