"""Write the results of an evaluation for people and for programs."""
