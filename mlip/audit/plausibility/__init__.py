"""Whether labels can be in the units and signs that they were read in, judged without a model."""
