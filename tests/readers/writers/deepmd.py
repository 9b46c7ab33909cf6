"""Write frames as a DeePMD folder."""

import numpy as np


def write_deepmd(system, frames, raw=False):
    system.mkdir(parents=True)
    names = sorted(set(frames[0].symbols), reverse=True)
    (system / "type_map.raw").write_text("\n".join(names))
    (system / "type.raw").write_text("\n".join(str(names.index(symbol)) for symbol in frames[0].symbols))
    for folder, part in (
        [(system, frames)] if raw else [(system / "set.000", frames[:2]), (system / "set.001", frames[2:])]
    ):
        folder.mkdir(exist_ok=True)
        arrays = {
            "coord": [atoms.positions.ravel() for atoms in part],
            "energy": [atoms.get_potential_energy() for atoms in part],
            "force": [atoms.get_forces().ravel() for atoms in part],
        }
        if frames[0].pbc.all():
            arrays["box"] = [atoms.cell.array.ravel() for atoms in part]
            arrays["virial"] = [-atoms.get_volume() * atoms.get_stress(voigt=False).ravel() for atoms in part]
        else:
            (system / "nopbc").touch()
        for name, array in arrays.items():
            np.savetxt(folder / f"{name}.raw", array) if raw else np.save(folder / f"{name}.npy", array)
    return system
