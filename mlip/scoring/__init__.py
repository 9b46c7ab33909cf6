"""Measure a model's errors on labelled frames."""
