"""Write frames as the output of pw.x."""

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress as full

from tests.readers.writers.vasp import KBAR, rows

RYDBERG, BOHR, ALAT = 13.605692, 0.5291772, 7
SCF, DONE = "\n     Self-consistent Calculation\n", "\n   JOB DONE.\n"
CONVERGED = "     convergence has been achieved in   3 iterations\n"


def header(atoms, kinds=None, potentials=None):
    kinds = kinds or list(atoms.symbols)
    text = "     Program PWSCF v.7.2 starts on  1Jan2024\n     number of atoms/cell      =  4\n"
    text += "     scf convergence threshold =      1.0E-06\n"
    text += f"     celldm(1)={ALAT:11.6f}  celldm(2)=   0.000000\n     crystal axes: (cart. coord. in units of alat)\n"
    text += rows("   a(1) = ( %.8f %.8f %.8f )", atoms.cell.array / BOHR / ALAT)
    text += "     atomic species   valence    mass     pseudopotential\n"
    text += rows("        %s   11.00    63.54600     %s( 1.00)", zip(kinds, potentials or atoms.symbols, strict=True))
    text += "     site n.     atom                  positions (alat units)\n"
    for index, (kind, position) in enumerate(zip(kinds, atoms.positions / BOHR / ALAT, strict=True), 1):
        text += rows(f"         {index}           {kind}  tau(   {index}) = (   %.8f   %.8f   %.8f  )", [position])
    return text


def cards(atoms, cell="angstrom", positions="angstrom"):
    lengths = {"angstrom": 1, "bohr": BOHR, "alat": ALAT * BOHR, "alat=  5.00000000": 5 * BOHR}
    values = atoms.get_scaled_positions(False) if positions == "crystal" else atoms.positions / lengths[positions]
    text = f"CELL_PARAMETERS ({cell})\n" + rows("%.9f %.9f %.9f", atoms.cell.array / lengths[cell])
    text += f"\nATOMIC_POSITIONS ({positions})\n"
    return text + rows("%s %.9f %.9f %.9f 0 0 1", [(s, *row) for s, row in zip(atoms.symbols, values, strict=True)])


def energy_line(energy, mark="!", accuracy=1e-7):
    text = f"{mark:2}   total energy              = {energy / RYDBERG:.8f} Ry\n"
    return text + f"     estimated scf accuracy    < {accuracy:.8f} Ry\n"


def iteration(energy, mark="!", accuracy=1e-7):
    return "     iteration #  1     ecut=    30.00 Ry\n" + energy_line(energy, mark, accuracy)


def scf(energy):
    return SCF + iteration(-0.5, "", 0.1) + iteration(energy) + CONVERGED


def results(atoms):
    _, forces, stress = atoms.calc.results.values()
    text = "     Forces acting on atoms (cartesian axes, Ry/au):\n\n"
    text += rows("     atom    1 type  1   force = %.8f %.8f %.8f", forces * BOHR / RYDBERG)
    text += "\n     Total force = 0.01\n          total   stress  (Ry/bohr**3)                   (kbar)     P=  1\n"
    return text + rows(6 * " %.10f", np.hstack([-full(stress) * BOHR**3 / RYDBERG, -full(stress) / KBAR]))


def espresso(frames, cycle=scf, **units):
    text = header(frames[0])
    for index, atoms in enumerate(frames):
        text += (cards(atoms, **units) if index else "") + cycle(atoms.calc.results["energy"]) + results(atoms)
    return text + DONE
