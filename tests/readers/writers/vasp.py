"""Write frames as VASP's OUTCAR and vasprun.xml."""

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress as full

from tests.data.samples import crystals

KBAR = 1 / 1602.1766
FRAMES = crystals(3)
TAGS = {"NELM": 6, "EDIFF": 1e-4, "ICHARG": 2, "IALGO": 38, "ISIF": 2}
SETTLING = (1.0, 1e-3, 1e-5)  # the change of the energy in each iteration
POTENTIALS, VALENCES = ("PAW_PBE Au 04Oct2007", "PAW_PBE Cu_pv 06Sep2000"), (11, 17)
END = " General timing and accounting informations for this job:\n"


def rows(template, values):
    return "".join(template % tuple(row) + "\n" for row in values)


def outcar_header(potentials=POTENTIALS, counts=(1, 3), **tags):
    text = " vasp.6.3.2\n" + 2 * "".join(f" POTCAR:    {title}\n" for title in potentials)
    text += f"   number of dos      NEDOS =    301   number of ions     NIONS = {sum(counts):6}\n"
    text += "   ions per type =            " + "".join(f"{count:4}" for count in counts) + "\n"
    text += "   ZVAL   = " + "".join(f"{VALENCES[kind % 2]:6.2f}" for kind in range(len(counts))) + "\n"
    text += "   METAGGA=      F    non-selfconsistent MetaGGA calc.\n"
    return text + "".join(f"   {name:7}= {value};\n" for name, value in (TAGS | tags).items())


def outcar_iterations(step, changes=SETTLING):
    iteration = "----------- Iteration {:6}({:4})  -----------\n total energy-change (2. order) :{:14.7E}  (0.1E-09)\n"
    text = "".join(iteration.format(step, number, change) for number, change in enumerate(changes, 1))
    return text + "------------ aborting loop because EDIFF is reached ------------\n"  # VASP 5 always says so


def outcar_forces(atoms, mark=""):
    _, forces, stress = atoms.calc.results.values()
    text = rows("  in kB " + 6 * "%12.5f", [-stress[[0, 1, 2, 5, 3, 4]] / KBAR])  # XX YY ZZ XY YZ ZX
    text += "      direct lattice vectors                 reciprocal lattice vectors\n"
    text += rows(6 * "%13.9f", np.hstack([atoms.cell, atoms.cell.reciprocal()]))
    text += f" POSITION                                       TOTAL-FORCE (eV/Angst){mark}\n ---------\n"
    return text + rows(6 * "%14.6f", np.hstack([atoms.positions, forces]))


def outcar_energy(atoms, mark=""):
    energy = atoms.calc.results["energy"]
    text = f"  {mark}FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n  ---------\n"
    text += f"  free  energy {mark:2}TOTEN  = {energy:18.8f} eV\n\n"
    return text + f"  {mark}energy  without entropy= {energy + 0.02:18.8f}  energy(sigma->0) = {energy + 0.01:18.8f}\n"


def outcar(frames, changes=SETTLING, **header):
    text = outcar_header(**header)
    for step, atoms in enumerate(frames, 1):
        text += outcar_iterations(step, changes) + outcar_forces(atoms) + outcar_energy(atoms)
    return text + END


def varray(name, values, template=3 * " %.10f"):
    return f'<varray name="{name}">\n{rows(f"<v>{template}</v>", values)}</varray>\n'


def xml_structure(atoms):
    basis, positions = varray("basis", atoms.cell.array), varray("positions", atoms.get_scaled_positions(False))
    return f"<crystal>{basis}</crystal>{positions}"


def xml_energy(free, extrapolated):
    return f'<energy><i name="e_fr_energy">{free:.8f}</i><i name="e_0_energy">{extrapolated:.8f}</i></energy>\n'


def xml_results(atoms, added=0.0):
    """Return a step's results with the `e_0_energy` of VASP 5, which is the entropy term."""
    energy, forces, stress = atoms.calc.results.values()
    text = f"<structure>{xml_structure(atoms)}</structure>" + varray("forces", forces)
    return text + varray("stress", -full(stress) / KBAR) + xml_energy(energy + added, -0.02)


def vasprun(frames, changes=SETTLING, potentials=POTENTIALS, **tags):
    """The iterations lack a dispersion correction of -0.5 eV, and the results have a PV term."""
    items = "".join(f'<i name="{name}">{value}</i>\n' for name, value in (TAGS | tags).items())
    species = "".join(f"<rc><c>{symbol}</c><c>{1 + (symbol == 'Cu')}</c></rc>" for symbol in frames[0].symbols)
    types = rows("<rc><c/><c/><c/><c>%.8f</c><c> %s </c></rc>", zip(VALENCES, potentials, strict=True))
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n'
    text += f'<parameters>{items}<separator name="response functions"><i name="NELM">1</i></separator></parameters>\n'
    text += f'<atominfo><array name="atoms"><set>{species}</set></array>'
    text += f'<array name="atomtypes"><set>{types}</set></array></atominfo>'
    text += f'<structure name="initialpos">{xml_structure(frames[0])}'
    text += varray("selective", ["FFF", "TTT", "TFT", "TTT"], "%s %s %s") + "</structure>\n"
    for atoms in frames:
        energies = atoms.calc.results["energy"] + 0.5 + np.cumsum(changes) - sum(changes)
        text += "<calculation>\n" + "".join(f"<scstep>{xml_energy(one, one + 0.01)}</scstep>" for one in energies)
        text += xml_results(atoms, tags.get("PSTRESS", 0) * KBAR * atoms.get_volume()) + "</calculation>\n"
    return text + "</modeling>\n"


OUTPUTS = {"OUTCAR": outcar, "vasprun.xml": vasprun}
