"""Names and types that every other package shares."""
