from mlip.data.frames import set_digests as set_digests
