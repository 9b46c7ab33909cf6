"""Check that a model behaves physically."""
