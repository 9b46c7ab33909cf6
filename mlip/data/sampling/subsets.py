from mlip.data.sampling.draw import subset as subset
