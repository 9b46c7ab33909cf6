"""Each command has a module here, with a `main` that takes its arguments."""
