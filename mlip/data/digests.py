"""Describe sets of frames in a few short strings, which differ if the frames do."""

from collections.abc import Mapping

from mlip.core.text import counted
from mlip.data.cache.store import IN_CONTENT_HASH
from mlip.data.frames import Frames


def set_digests(sets: Mapping[str, Frames]) -> dict[str, str]:
    """Return what ranks compare to be sure that they hold the same frames, with keys that suit a message."""
    digests = {
        f"data ({name})": f"{counted(len(frames), 'frame')} with fingerprint {frames.fingerprint}"
        for name, frames in sets.items()
    }
    for name, frames in sets.items():
        further = [frames.digest(f"{label}_hash") for label in frames.labels if label not in IN_CONTENT_HASH]
        digests[f"heads, states and further labels ({name})"] = "-".join([frames.conditions_fingerprint, *further])
    return digests
