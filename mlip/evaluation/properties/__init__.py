"""What a scientist would compute with a potential. All of it takes any ASE calculator."""
