"""Decide which frames go into which set, and into which step."""
