"""Judge a trained model, and write the report."""
