"""Compile a potential together with its derivatives."""
