"""This package holds the optimizers, the learning-rate schedule and the moving average."""
