"""Write the parts of a Gaussian log."""

import numpy as np

RULE = " " + "-" * 69 + "\n"
WATER = np.array([[0.1, 0.2, 0.3], [1.06, 0.2, 0.3], [-0.2, 1.1, 0.4]])
FORCES = np.array([[-0.03, -0.02, 0.001], [0.02, 0.005, 0.002], [0.01, 0.015, -0.003]])
TURN = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # from the input orientation to the standard one
END = " Normal termination of Gaussian 16 at Mon Jan  1 00:00:00 2024.\n"
MP2 = " E2 =    -0.2000000000D+00 EUMP2 =    -0.76600000000000D+02\n"


def job(route="b3lyp/6-31g(d) force", basis="6-31G(d)", state=(0, 1), names=("O", "H", "H")):
    wrapped = "".join(f" {f'#p {route}'[start : start + 70]}\n" for start in range(0, len(route) + 3, 70))
    echo = "".join(f" {name:<18}{x:10.5f}{y:10.5f}{z:10.5f}\n" for name, (x, y, z) in zip(names, WATER, strict=True))
    return (
        f" Entering Gaussian System, Link 0=g16\n{RULE}{wrapped}{RULE} 99//99;\n{RULE} #1 of many\n{RULE}"
        f" Symbolic Z-matrix:\n Charge = {state[0]:2} Multiplicity = {state[1]}\n{echo}"
        f" Standard basis: {basis} (6D, 7F)\n"
    )


def orientation(kind, positions, numbers=(8, 1, 1)):
    rows = enumerate(zip(numbers, positions, strict=True), 1)
    return (
        f"                          {kind} orientation:\n{RULE}"
        " Center     Atomic      Atomic             Coordinates (Angstroms)\n"
        f" Number     Number       Type             X           Y           Z\n{RULE}"
        + "".join(f"{i:7}{z:11}{0:12}    {r[0]:12.6f}{r[1]:12.6f}{r[2]:12.6f}\n" for i, (z, r) in rows)
        + RULE
    )


def structure(positions=WATER, kinds=("Input", "Standard")):
    turned = {"Input": positions, "Standard": (positions - positions.mean(axis=0)) @ TURN}
    symmetry = "" if "Standard" in kinds else " Symmetry turned off by external request.\n"
    return "".join(orientation(kind, turned[kind]) for kind in kinds) + symmetry


def scf(energy=-76.4, method="RB3LYP", atoms=3):
    return (
        f"       nuclear repulsion energy         9.1 Hartrees.\n NAtoms={atoms:5} NActive={atoms:5} NUniq=    3\n"
        f" SCF Done:  E({method}) =  {energy:.10f}     A.U. after   10 cycles\n"
    )


def dipole(x, y, z):
    return (
        f" Dipole moment (field-independent basis, Debye):\n    X={x:20.4f}    Y={y:20.4f}    Z={z:20.4f}  Tot= 2.0\n"
    )


def forces(values=FORCES, numbers=(8, 1, 1)):
    rows = enumerate(zip(numbers, values, strict=True), 1)
    return (
        f"{RULE} Center     Atomic                   Forces (Hartrees/Bohr)\n"
        f" Number     Number              X              Y              Z\n{RULE}"
        + "".join(f"{'' if z < 0 else i:>7}{z:9}       {f[0]:15.9f}{f[1]:15.9f}{f[2]:15.9f}\n" for i, (z, f) in rows)
        + RULE
    )


def relaxation(kinds=("Input", "Standard")):
    """Return a relaxation followed by frequencies, whose job computes the last structure again."""
    last = structure(WATER * 1.01, kinds)
    first = job("b3lyp/6-31g(d) opt freq") + structure(WATER, kinds) + scf() + dipole(1, 2, 0.5) + forces()
    second = last + scf(-76.41) + forces(FORCES / 2)
    link = " Link1:  Proceeding to internal job step number  2.\n"
    return first + second + last + END + link + job("Geom=AllCheck RB3LYP/6-31G(d) Freq") + second + END
