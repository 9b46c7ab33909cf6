"""Find the files under a path that hold frames, and tell their formats."""
