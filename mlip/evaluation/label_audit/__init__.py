"""Use a trained model to find labels that were read in a wrong unit, sign or order."""
