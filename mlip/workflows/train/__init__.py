"""Carry a training run from its settings to its report. Start reading at run.py."""
