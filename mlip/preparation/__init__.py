"""Turn cached frames into the sets that are trained on or evaluated, and refuse data that is wrong."""
