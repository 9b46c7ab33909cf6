"""This package holds the names and types that every other package shares."""
