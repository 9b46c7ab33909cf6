"""Cache frames, split them into sets, and serve them in batches."""
