"""Find and read the frames on which a stored model is evaluated."""
