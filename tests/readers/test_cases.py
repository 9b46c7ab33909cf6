"""Test small inputs, each of a kind that is easy to misread. cases/expected.json has their figures."""

import json
import shutil

import pytest

from mlip.cli.inspect import build_report
from mlip.cli.main import main
from mlip.preparation.prepare import prepare
from tests.data.samples import config, warnings_of
from tests.paths import CASES

EXPECTED = json.loads((CASES / "expected.json").read_text())
RYDBERG, BOHR = 13.605692, 0.5291772


def surveyed(name, **settings):
    return prepare(config(CASES / name, settings), 5.0)


def energies(dataset):
    return pytest.approx(dataset.frames.column("energy").tolist())


def warns(dataset, *words):
    return any(all(word in warning for word in words) for warning in warnings_of(dataset))


def last_positions(dataset):
    return pytest.approx([dataset.frames.atoms(index).positions[-1, 0] for index in range(len(dataset.frames))])


def says(dataset, words):
    return any(words in line for line in build_report(dataset, 5.0)["summary"])


# What each case's `why` claims, beyond its figures.
WHY = {
    "qe_iprint1.pwo": lambda d: energies(d) == [-15.8 * RYDBERG],
    "qe_md_restart.pwo": lambda d: last_positions(d) == [2.6 * BOHR] and warns(d, "1 step", "positions"),
    "qe_old_spin.pwo": lambda d: last_positions(d) == [2.4 * BOHR] and d.frames.labels == ["energy", "forces"],
    "units_in_header.xyz": lambda d: last_positions(d) == [1.33] and says(d, "force-unit=hartree/bohr"),
    "vasp_unconverged": lambda d: (
        warns(d, "1 step", "NELM", "data.keep_unconverged=true")
        and energies(surveyed("vasp_unconverged", keep_unconverged=True)) == [-10.5, -9.9, -10.7]
    ),
    "vasp_bands": lambda d: (
        warns(d, "bands/vasprun.xml", "ICHARG") and len(surveyed("vasp_bands", keep_unconverged=True).frames) == 4
    ),
    "vasp_mlff": lambda d: (
        energies(d) == energies(surveyed("vasp_mlff", keep_unconverged=True)).expected == [-10.5, -10.7]
    ),
    "vasp_nwrite0": lambda d: energies(d) == [-10.5, -10.7] and last_positions(d) == [1.3, 1.36],
    "vasp_zr_as_r": lambda d: d.frames.elements == (40,),
    "vasp_lepsilon": lambda d: [source["skipped"] for source in d.frames.store.manifest["sources"]] == [0],
    "vasp_vdw_columns": lambda d: d.frames.batch([0]).values["forces"][1].tolist() == [0.3] * 3,
    "vasp_old_order": lambda d: energies(d) == [-10.5] and d.frames.labels == ["energy", "forces", "stress"],
    "passed_over": lambda d: d.frames.store.names == ["run1/vasprun.xml", "run2/vasprun.xml.relax1"],
    "deepmd_kind_names": lambda d: d.frames.atoms(0).get_chemical_symbols() == ["Fe", "Fe"],
    "other_formats": lambda d: (
        last_positions(d) == [1.3, 1.36]
        and warns(d, "b.cfg", "data.element_names")
        and energies(surveyed("other_formats", element_names=["Si"])) == [-10.5, -10.6, -10.7]
    ),
    "false_gradient_warning.xyz": lambda d: not warns(d, "gradient"),
    "false_hartree_warning.xyz": lambda d: not warns(d, "Hartree"),
    "false_gpa_warning.xyz": lambda d: not warns(d, "GPa"),
    "e0_other_zero.xyz": lambda d: warns(d, "one atoms", "zero"),
    "vasp_lone_atom": lambda d: len(d.isolated) == 1 and d.isolated.origin(0) == "atom/OUTCAR frame 0",
    "nep_weight.xyz": lambda d: (
        d.frames.weights.tolist() == [1, 0.01] and [d.frames.config_type(n) for n in (0, 1)] == ["bulk", "hot"]
    ),
    "stress_weight_no_labels.xyz": lambda d: "stress" not in d.frames.labels,  # test_label_audit.py trains on it
    "mixed_charge.xyz": lambda d: len(d.conditions.states) == 2 and says(d, "Charge and spin are inputs"),
    "castep_langevin": lambda d: d.frames.labels == ["energy"] and warns(d, "Langevin", ".castep file"),
    "castep_langevin_last": lambda d: d.frames.batch([1]).values["forces"].tolist() == [[1, 0, 0], [-1, 0, 0]],
    "cp2k_bare_coord_xyz": lambda d: d.frames.store.names == ["wat-pos-1.xyz"] and not warnings_of(d),
    "cp2k_renamed_forces": lambda d: "same run" in d.passed_over["wat-nvt.force-frc-1.xyz"],
}
REFUSED = [name for name, expected in EXPECTED.items() if "refused" in expected]
POOLS = ["lammps_dump"]  # see sets/test_lammps_dump.py


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in REFUSED + POOLS])
def test_a_case_gives_its_figures_for_its_reason(name, capsys):
    assert main(["inspect", "--datadir", str(CASES / name), "--json"]) == 0
    report, expected = json.loads(capsys.readouterr().out), dict(EXPECTED[name])
    found = report["total"] | {"reference_energies": report["reference_energies"], "warns": bool(report["warnings"])}
    found["no_forces"], why = found["forces_rms"] is None, expected.pop("why")
    for key, value in expected.items():
        assert found[key] == pytest.approx(value, abs=1e-5), (key, report["warnings"])
    assert WHY[name](surveyed(name)), why


@pytest.mark.parametrize("name", REFUSED)
def test_a_case_with_no_frame_is_refused_with_its_cause(name, capsys):
    assert main(["inspect", "--datadir", str(CASES / name), "--json"]) == 2
    assert EXPECTED[name]["refused"] in capsys.readouterr().err


def test_a_side_file_of_a_run_that_is_read_is_no_loss(tmp_path):
    run = shutil.copytree(CASES / "vasp_old_order", tmp_path / "run")
    (run / "XDATCAR").write_text("Si\n1\n5 0 0\n0 5 0\n0 0 5\nSi\n1\nDirect configuration= 1\n0 0 0\n")
    assert warnings_of(prepare(config(run, {}), 5.0)) == []
