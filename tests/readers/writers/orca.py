"""Write the parts of ORCA's output."""

import numpy as np

HARTREE, BOHR = 27.211386, 0.5291772
RULE = "-" * 30 + "\n"
WATER = np.array([[0.1, 0.2, 0.3], [1.06, 0.2, 0.3], [-0.2, 1.1, 0.4]])
GRADIENT = np.array([[0.03, 0.02, -0.001], [-0.02, -0.005, -0.002], [-0.01, -0.015, 0.003]])
END = "                             ****ORCA TERMINATED NORMALLY****\n"


def header(*lines):
    echo = "".join(f"|{number:3}> {line}\n" for number, line in enumerate([*lines, "   ****END OF INPUT****"], 1))
    return f"                                 * O   R   C   A *\nNAME = input.inp\n{echo}"


def structure(positions=WATER, nuclei=(("O", 8), ("H", 1), ("H", 1)), state=(0, 1)):
    rows = list(zip(nuclei, positions, strict=True))
    return (
        f"{RULE}CARTESIAN COORDINATES (ANGSTROEM)\n{RULE}"
        + "".join(f"  {name:3}{r[0]:12.6f}{r[1]:12.6f}{r[2]:12.6f}\n" for (name, _), r in rows)
        + f"\n{RULE}CARTESIAN COORDINATES (A.U.)\n{RULE}"
        + "  NO LB      ZA    FRAG     MASS         X           Y           Z\n"
        + "".join(f"{i:4} {name:3}{z:8.4f}    0     1.008 {columns(r / BOHR)}" for i, ((name, z), r) in enumerate(rows))
        + f"\n{RULE} Total Charge           Charge          ....{state[0]:5}\n"
        + f" Multiplicity           Mult            ....{state[1]:5}\n"
    )


def columns(vector):
    return "".join(f"{value:15.9f}" for value in vector) + "\n"


def energy(value=-76.4, remark=""):
    return f"{RULE}FINAL SINGLE POINT ENERGY {value:22.12f}{remark}\n{RULE}"


def gradient(values=GRADIENT, heading=f"CARTESIAN GRADIENT\n{RULE}\n"):
    rows = "".join(
        f"{i:4}   {name}   :{columns(row)}" for i, (name, row) in enumerate(zip("OHH", values, strict=True), 1)
    )
    return f"{RULE}{heading}{rows}\nDifference to translation invariance:\n           :{columns([0, 0, 0])}"


def engrad(value=-76.4):
    return (
        f"#\n# Number of atoms\n#\n 3\n#\n# The current total energy in Eh\n#\n {value:.12f}\n"
        "#\n# The current gradient in Eh/bohr\n#\n"
        + "".join(f"{value:21.12f}\n" for value in GRADIENT.ravel())
        + "#\n# The atomic numbers and current coordinates in Bohr\n#\n"
        + "".join(f"{z:4} {columns(r / BOHR)}" for z, r in zip((8, 1, 1), WATER, strict=True))
    )
