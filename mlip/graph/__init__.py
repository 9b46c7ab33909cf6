"""Frames as tensors: neighbour lists, batches, padding and micro-batches."""
