"""Each sample is written here in its format's own units, signs and order, with constants apart from the reader's."""

import gzip

import numpy as np
import pytest
from ase.stress import voigt_6_to_full_3x3_stress as full

from tests.data.samples import assert_same, crystals, load, read, refusal

KBAR, RYDBERG, BOHR, KCAL = 1 / 1602.1766, 13.605692, 0.5291772, 0.0433641039
FRAMES = crystals(3)


def rows(template, values):
    return "".join(template % tuple(row) + "\n" for row in values)


def outcar(frames):
    text = " vasp.6.3.2\n" + 2 * " POTCAR:    PAW_PBE Au 04Oct2007\n POTCAR:    PAW_PBE Cu_pv 06Sep2000\n"
    text += "   ions per type =               1   3\n"
    for step, atoms in enumerate(frames, 1):
        energy, forces, stress = atoms.calc.results.values()
        text += f"----------- Iteration {step:6}(   1)  -----------\n"
        text += rows("  in kB " + 6 * "%12.5f", [-stress[[0, 1, 2, 5, 3, 4]] / KBAR])  # XX YY ZZ XY YZ ZX
        text += "      direct lattice vectors                 reciprocal lattice vectors\n"
        text += rows(6 * "%13.9f", np.hstack([atoms.cell, atoms.cell.reciprocal()]))
        text += " POSITION                                       TOTAL-FORCE (eV/Angst)\n ---------\n"
        text += rows(6 * "%14.6f", np.hstack([atoms.positions, forces]))
        text += "  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n  ---------\n"
        text += f"  free  energy   TOTEN  = {energy:18.8f} eV\n\n"
        text += f"  energy  without entropy= {energy + 0.02:18.8f}  energy(sigma->0) = {energy + 0.01:18.8f}\n"
    return text + " General timing and accounting informations for this job:\n"


def vasprun(frames):
    def varray(name, values, template=3 * " %.10f"):
        return f'<varray name="{name}">\n{rows(f"<v>{template}</v>", values)}</varray>\n'

    def structure(atoms):
        basis, positions = varray("basis", atoms.cell.array), varray("positions", atoms.get_scaled_positions(False))
        return f"<crystal>{basis}</crystal>{positions}"

    species = "".join(f"<rc><c>{symbol}</c><c>1</c></rc>" for symbol in frames[0].symbols)
    text = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n<kpoints>'
    text += varray("kpointlist", [[0, 0, 0]]) + varray("weights", [[1]], "%f") + "</kpoints>"
    text += f'<atominfo><array name="atoms"><set>{species}</set></array></atominfo>'
    text += f'<structure name="initialpos">{structure(frames[0])}'
    text += varray("selective", ["FFF", "TTT", "TFT", "TTT"], "%s %s %s") + "</structure>\n"
    for atoms in frames:
        energy, forces, stress = atoms.calc.results.values()
        energies = f'<energy><i name="e_fr_energy">{energy}</i><i name="e_0_energy">{energy + 0.01}</i></energy>'
        text += f"<calculation>\n<scstep>{energies}</scstep><structure>{structure(atoms)}</structure>"
        text += varray("forces", forces) + varray("stress", -full(stress) / KBAR) + f"{energies}\n</calculation>\n"
    return text + "</modeling>\n"


def espresso(frames, hybrid=False):
    text = "     Program PWSCF v.7.2 starts on  1Jan2024\n     number of atoms/cell      =  4\n"
    text += "     celldm(1)=   7.000000  celldm(2)=   0.000000\n     crystal axes: (cart. coord. in units of alat)\n"
    text += rows("   a(1) = ( %.8f %.8f %.8f )", frames[0].cell.array / BOHR / 7)
    text += "     site n.     atom                  positions (alat units)\n"
    for index, (symbol, position) in enumerate(zip(frames[0].symbols, frames[0].positions / BOHR / 7, strict=True), 1):
        text += rows(f"         {index}           {symbol}  tau(   {index}) = (   %.8f   %.8f   %.8f  )", [position])
    for atoms in frames:
        energy, forces, stress = atoms.calc.results.values()
        if atoms is not frames[0]:
            text += "CELL_PARAMETERS (angstrom)\n" + rows("%.9f %.9f %.9f", atoms.cell.array)
            text += "\nATOMIC_POSITIONS (angstrom)\n"
            text += rows("%s %.9f %.9f %.9f 0 0 1", [(atom.symbol, *atom.position) for atom in atoms])
        text += "\n     Self-consistent Calculation\n"
        text += "!    total energy              =     -0.5 Ry\n" * hybrid
        text += f"{'!!' if hybrid else '! '}   total energy              = {energy / RYDBERG:.8f} Ry\n"
        text += "     Forces acting on atoms (cartesian axes, Ry/au):\n\n"
        text += rows("     atom    1 type  1   force = %.8f %.8f %.8f", forces * BOHR / RYDBERG)
        text += "\n     Total force = 0.01\n          total   stress  (Ry/bohr**3)                   (kbar)     P=  1\n"
        text += rows(6 * " %.8f", np.hstack([-full(stress) * BOHR**3 / RYDBERG, -full(stress) / KBAR]))
    return text + "\n   JOB DONE.\n"


OUTPUTS = {"OUTCAR": outcar, "OUTCAR_run2": outcar, "vasprun.xml": vasprun, "relax.out": espresso}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_dft_output_gives_free_energy_raw_forces_and_ases_stress(tmp_path, name, suffix):
    data = OUTPUTS[name](FRAMES).encode()
    (tmp_path / f"{name}{suffix}").write_bytes(gzip.compress(data.replace(b"\n", b"\r\n")) if suffix else data)
    assert_same(read(tmp_path), FRAMES, 2e-6)


def test_the_users_units_do_not_scale_dft_output(tmp_path):
    (tmp_path / "OUTCAR").write_text(outcar(FRAMES))
    assert_same(read(tmp_path, energy_unit="Hartree", length_unit="Bohr"), FRAMES, 2e-6)


def test_espresso_with_a_hybrid_functional_gives_the_converged_energy(tmp_path):
    (tmp_path / "scf.pwo").write_text(espresso(FRAMES, hybrid=True))
    assert_same(read(tmp_path), FRAMES, 2e-6)


@pytest.mark.parametrize("name", ["OUTCAR", "vasprun.xml", "relax.out"])
@pytest.mark.parametrize("lost", [90, 400, 600])
def test_a_cut_off_last_step_is_refused_or_skipped_and_counted(tmp_path, caplog, name, lost):
    (tmp_path / name).write_text(OUTPUTS[name](FRAMES)[:-lost])
    assert refusal(tmp_path).startswith(f"{name} frame 2: the output is truncated")
    assert_same(read(tmp_path, skip_invalid=True), FRAMES[:2], 2e-6)
    assert "Skipped 1 invalid frame" in caplog.text


def test_damage_inside_a_vasprun_does_not_lose_the_later_steps_in_silence(tmp_path):
    (tmp_path / "vasprun.xml").write_text(vasprun(FRAMES).replace("</calculation>", "</calculation><<", 1))
    assert refusal(tmp_path).startswith("vasprun.xml frame 1: the XML is damaged")


def test_a_vasp_run_is_read_once_when_both_its_files_are_there(tmp_path):
    (tmp_path / "OUTCAR").write_text(outcar(FRAMES))
    (tmp_path / "vasprun.xml").write_text(vasprun(FRAMES))
    dataset = load(tmp_path)
    assert (len(dataset.frames), list(dataset.passed_over)) == (3, ["OUTCAR"])
