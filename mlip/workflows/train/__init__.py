"""Carry a training run from its settings to its report."""
