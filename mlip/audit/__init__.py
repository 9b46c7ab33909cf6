"""Judge a data set before a model is trained on it, and summarise it."""
