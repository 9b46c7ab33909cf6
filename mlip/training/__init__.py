"""Fit a potential: the step, the loss, the loop and checkpoints."""
