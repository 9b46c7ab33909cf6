"""Every setting with its default, and the grammar of overrides."""
