"""Turn frames into tensors: neighbour lists, batches, padding and micro-batches."""
