"""Break a model's errors down by element and by kind of frame."""
