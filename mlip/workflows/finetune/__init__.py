"""Adapt a trained model to new data."""
