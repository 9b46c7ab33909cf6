"""Write frames as extended XYZ, with labels under REF_* and predictions under MLIP_*.

No key is a bare `energy` or `forces`, so neither ASE nor a trainer can take a prediction for a label.
"""

import io
import re
from collections.abc import Sequence

from mlip.core.outputs import output_of
from mlip.core.quantities import LABELS
from mlip.core.text import printable
from mlip.data.frames import Frames
from mlip.graph.batch import Batch
from mlip.models.potential import Prediction

_PLAIN_KEY = re.compile(r"(?!MLIP_|(?i:lattice|properties|pbc)$)[\w.:/+-]+")


def as_xyz(name: str, frames: Frames, indices: Sequence[int], batch: Batch, prediction: Prediction) -> str:
    from ase.io.extxyz import write_extxyz  # ase.io takes a while to import

    text = io.StringIO()
    own = {key: values for key, values in prediction.items() if output_of(key).quantity}
    predicted, references = batch.split(own), batch.split(batch.values)
    for place, index in enumerate(indices):
        atoms = frames.atoms(index)
        info = {key: value for key, value in atoms.info.items() if _PLAIN_KEY.fullmatch(key) and value != ""}
        info |= {"MLIP_set": name, "MLIP_origin": frames.origin(index)}
        for key, values in predicted[place].items():
            (atoms.arrays if output_of(key).per_atom else info)[f"MLIP_{key}"] = values
        for label in LABELS:
            if label.name in batch.has and batch.has[label.name][place]:
                (atoms.arrays if label.per_atom else info)[f"REF_{label.name}"] = references[place][label.name]
        # ASE escapes neither line breaks nor backslashes, and would not read its own file back.
        atoms.info = {k: printable(v).replace("\\", "\\\\") if isinstance(v, str) else v for k, v in info.items()}
        write_extxyz(text, atoms)
    return text.getvalue()
