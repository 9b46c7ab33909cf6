"""This package has every setting with its default, and the grammar of overrides."""
