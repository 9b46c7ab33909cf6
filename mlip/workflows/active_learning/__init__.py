"""Choose frames to label, in a pool or in a loop of training, exploring, selecting and labelling."""
