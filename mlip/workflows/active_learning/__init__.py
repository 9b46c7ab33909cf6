"""Choosing frames to label, and the loop of training, exploring, selecting and labelling."""
