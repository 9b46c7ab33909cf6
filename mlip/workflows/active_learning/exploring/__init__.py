"""Make the structures that a simulation may visit, and move them with the last model."""
