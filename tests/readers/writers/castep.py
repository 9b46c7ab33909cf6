"""Write frames as the output of CASTEP."""

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress as full

HARTREE, BOHR, GPA = 27.211386, 0.52917721, 1 / 160.21766
END = "Total time          =      1.20 s\n"


def row(values, width=14, digits=6):
    return "".join(f"{value:{width}.{digits}f}" for value in values)


def header(settings=""):
    text = " |      CCC   AA    SSS  TTTTT  EEEEE  PPPP        |\n" + settings
    return text + "                         Total number of ions in cell =    4\n"


def structure(atoms):
    text = "                                      Unit Cell\n"
    text += "        Real Lattice(A)              Reciprocal Lattice(1/A)\n"
    text += "".join(row(values, digits=7) + "\n" for values in np.hstack([atoms.cell, atoms.cell.reciprocal()]))
    text += "                                     Cell Contents\n"
    text += "            x  Element    Atom        Fractional coordinates of atoms  x\n"
    text += "            x            Number           u          v          w      x\n"
    fractions = atoms.get_scaled_positions(wrap=False)
    text += "".join(f"            x  {a.symbol}  {a.index + 1:8}  {row(fractions[a.index])}   x\n" for a in atoms)
    return text + "            xxxxxxxxxxxxxxxxxxxxxxxx\n"


def energy(atoms, warning="", shift=0.0):
    free = atoms.calc.results["energy"] + shift
    text = f"SCF loop      Energy           Fermi           Energy gain       Timer   <-- SCF\n{warning}"
    text += f"Final energy, E             =  {free + 0.2:.9f}     eV\n"
    text += f"Final free energy (E-TS)    =  {free:.9f}     eV\n"
    return text + f"NB est. 0K energy (E-0.5TS)      =  {free + 0.1:.9f}     eV\n"


def forces(atoms, title="Forces", unit="eV/A", size=1.0):
    text = f" ************ {title} ************\n *      *\n *    Cartesian components ({unit})    *\n * ------ *\n"
    text += " *      x      y      z      *\n *      *\n"
    table = atoms.calc.results["forces"] / size
    return text + "".join(f" * {a.symbol} {a.index + 1:8}{row(table[a.index])} *\n" for a in atoms) + " *      *\n"


def stress(atoms):
    text = " ****** Stress Tensor ******\n *      *\n *    Cartesian components (GPa)    *\n * ------ *\n"
    text += " *      x      y      z      *\n *      *\n"
    table = full(atoms.calc.results["stress"]) / GPA
    return text + "".join(f" *  {axis}{row(values)}  *\n" for axis, values in zip("xyz", table, strict=True)) + " * *\n"


def dynamics(frames):
    return header() + "".join(structure(a) + energy(a) + forces(a) + stress(a) for a in frames) + END


def optimisation(frames, warnings=("", "", "")):
    """Return an optimisation that has the forces of its last step alone."""
    text = "".join(structure(a) + energy(a, warning) + stress(a) for a, warning in zip(frames, warnings, strict=False))
    return header() + text + " BFGS: Final Configuration:\n" + structure(frames[-1]) + forces(frames[-1]) + END


def trajectory(frames, is_dynamics=False):
    def tagged(tag, table, names=("",) * 3):
        return "".join(f" {name}{row(one, 27, 16)}  <-- {tag}\n" for name, one in zip(names, table, strict=False))

    text = " BEGIN header\n  \n END header\n  \n"
    for step, atoms in enumerate(frames):
        results, names = atoms.calc.results, [f"{atom.symbol} {atom.index + 1:8}" for atom in atoms]
        text += f"{step:30}\n" + tagged("E", [[results["energy"] / HARTREE, 1.0]])
        text += tagged("T", [[0.002]]) if is_dynamics else ""
        text += tagged("h", atoms.cell / BOHR) + tagged("S", full(results["stress"]) * BOHR**3 / HARTREE)
        text += tagged("R", atoms.positions / BOHR, names) + tagged("F", results["forces"] * BOHR / HARTREE, names)
    return text
