"""Compare the term for cohesion, with no network, to measured energies of atomisation: python -m benchmarks.binding

The molecules are ASE's G2 set (Curtiss et al., 1997), and the elements are at the volumes of ASE's Δ-codes set. The
compounds' heats of formation are approximate. The term's few constants were fitted to these same values.
"""

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.collections import dcdft
from ase.data import g2_1, g2_2

from mlip.config.schema import build_section
from mlip.core.bonding import COHESIVE_ENERGIES
from mlip.graph.batch import build_batch
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec

Measured = dict[str, tuple[Atoms, float]]  # a structure and the energy that parts it into atoms, in eV

COMPOUNDS = {  # the lattice constant in Å, and the heat that forming a mole gives off in kJ
    "rocksalt": {
        **{"NaCl": (5.64, 411), "LiF": (4.03, 616), "KBr": (6.6, 394), "MgO": (4.21, 602), "CaO": (4.81, 635)},
        **{"NiO": (4.18, 240), "TiC": (4.33, 184), "TiN": (4.24, 338), "ZrC": (4.7, 203), "PbS": (5.94, 100)},
        **{"LiH": (4.08, 91), "AgCl": (5.55, 127), "BaS": (6.39, 460), "UN": (4.89, 291), "MnO": (4.45, 385)},
    },
    "zincblende": {
        **{"SiC": (4.36, 65), "GaAs": (5.65, 71), "BN": (3.62, 254), "ZnS": (5.41, 206), "CdTe": (6.48, 92)},
        **{"GaN": (4.5, 150), "AlN": (4.38, 318), "InP": (5.87, 89), "ZnO": (4.6, 350)},
    },
    "cesiumchloride": {"NiAl": (2.89, 118), "CsCl": (4.12, 443), "CuZn": (2.95, 22), "TiNi": (3.01, 68)},
    "fluorite": {"CaF2": (5.46, 1228), "CeO2": (5.41, 1089), "ZrO2": (5.1, 1080), "TiH2": (4.45, 144)},
}


def molecules() -> Measured:
    data, found = g2_1.data | g2_2.data, {}
    for name, entry in data.items():
        if len(atoms := Atoms(entry["symbols"], entry["positions"])) > 1:
            of_atoms = sum(data[symbol]["enthalpy"] - data[symbol]["thermal correction"] for symbol in atoms.symbols)
            at_rest = entry["enthalpy"] - entry["thermal correction"] - entry["ZPE"]
            found[name] = atoms, (of_atoms - at_rest) * units.kcal / units.mol
    return found


def elements() -> Measured:
    return {atoms[0].symbol: (atoms, COHESIVE_ENERGIES[atoms.numbers].sum()) for atoms in dcdft}


def compounds() -> Measured:
    cells = {name: (bulk(name, kind, a=a), heat) for kind, of in COMPOUNDS.items() for name, (a, heat) in of.items()}
    return {
        name: (atoms, COHESIVE_ENERGIES[atoms.numbers].sum() + heat * units.kJ / units.mol)
        for name, (atoms, heat) in cells.items()
    }


def ratios(measured: Measured, cutoff: float = 5.0) -> dict[str, float]:
    """Return the term's energy of atomisation over the measured one, for each structure."""
    structures, energies = zip(*measured.values(), strict=True)
    spec = ModelSpec.new(build_section("model", {"model.cutoff": cutoff}), tuple(range(1, 97)))
    potential, batch = Potential(spec, "float64"), build_batch(structures, cutoff)
    found = batch.sum_by_frame(potential.strength(batch)).numpy()
    return dict(zip(measured, found / energies, strict=True))


if __name__ == "__main__":
    for kind in (molecules, compounds, elements):
        found = ratios(kind())
        ordered = [f"{name} {found[name]:.2f}" for name in sorted(found, key=found.__getitem__)]
        tenth, median, ninth = np.percentile(list(found.values()), [10, 50, 90])
        print(f"{len(found)} {kind.__name__}: median {median:.2f}, eight in ten from {tenth:.2f} to {ninth:.2f}")
        print(f"  lowest {', '.join(ordered[:9])}; highest {', '.join(ordered[-4:])}")
