from mlip.data.sampling.groups import scramble as scramble
