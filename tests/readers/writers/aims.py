"""Write frames as the output of FHI-aims."""

from ase.stress import voigt_6_to_full_3x3_stress as full

CONVERGED = "  Self-consistency cycle converged.\n"
END = "          Have a nice day.\n"


def vector(values):
    return "".join(f"{value:18.8f}" for value in values)


def header(atoms, settings="", charge=0, channels=1):
    text = "          Invoking FHI-aims ...\n"
    text += f"  | Number of atoms                   : {len(atoms):8}\n"
    text += f"  | Number of spin channels           : {channels:8}\n{settings}"
    text += f"  Charged system requested: Charge = {charge:14.6E}.\n" if charge else ""
    electrons = atoms.numbers.sum() - charge
    text += f"  The structure contains {len(atoms):8} atoms,  and a total of {electrons:14.3f} electrons.\n"
    text += "  Input geometry:\n"
    if atoms.pbc.any():
        text += "  | Unit cell:\n" + "".join(f"  |{vector(row)}\n" for row in atoms.cell)
    else:
        text += "  | No unit cell requested.\n"
    text += "  | Atomic structure:\n  |       Atom                x [A]            y [A]            z [A]\n"
    return text + "".join(f"  | {a.index + 1:4}: Species {a.symbol:8}{vector(a.position)}\n" for a in atoms) + "\n"


def scf(atoms, verdict=CONVERGED, shift=0.0):
    results = atoms.calc.results
    text = f"          Begin self-consistency loop: Re-initialization.\n{verdict}"
    if "stress" in results:
        text += "  |              Analytical stress tensor - Symmetrized               |\n"
        text += "  |                  Cartesian components [eV/A**3]                   |\n"
        text += "  |                x                y                z                |\n"
        text += "".join(f"  |  {x}{vector(row)}   |\n" for x, row in zip("xyz", full(results["stress"]), strict=True))
    energy = results["energy"] + shift
    text += "  Energy and forces in a compact form:\n"
    text += f"  | Total energy uncorrected      : {energy + 0.2:30.15E} eV\n"
    text += f"  | Total energy corrected        : {energy + 0.1:30.15E} eV  <-- do not rely on this value\n"
    text += f"  | Electronic free energy        : {energy:30.15E} eV\n"
    text += "  Total atomic forces (unitary forces cleaned) [eV/Ang]:\n"
    return (
        text + "".join(f"  | {atom:4}{vector(force)}\n" for atom, force in enumerate(results["forces"], 1)) + "  --\n"
    )


def structure(title, atoms):
    text = f"  {title}\n                         x [A]             y [A]             z [A]\n"
    text += "".join(f"  lattice_vector{vector(row)}\n" for row in atoms.cell if atoms.pbc.any())
    return text + "".join(f"            atom{vector(atom.position)}  {atom.symbol}\n" for atom in atoms) + "  --\n"


def relaxation(frames, verdicts=(CONVERGED,) * 3, **start):
    cycles = [scf(atoms, verdict) for atoms, verdict in zip(frames, verdicts, strict=False)]
    moves = ["", *(structure("Updated atomic structure:", atoms) for atoms in frames[1:])]
    text = header(frames[0], **start) + "".join(move + cycle for move, cycle in zip(moves, cycles, strict=True))
    return text + structure("Final atomic structure:", frames[-1]) + END


def dynamics(frames):
    title = "Atomic structure (and velocities) as used in the preceding time step:"
    return header(frames[0]) + "".join(scf(atoms) + structure(title, atoms) for atoms in frames) + END
