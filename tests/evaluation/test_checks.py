"""Each check passes a sound potential from ASE, and catches one with the fault that it looks for."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.eos import EquationOfState

from mlip import MLIPCalculator
from mlip.core.findings import Level
from mlip.evaluation.checks import dimers, dynamics
from mlip.evaluation.checks.dimers import ROUGH_STRIDE, check_dimers, find_hole, scan
from mlip.evaluation.checks.dynamics import StructureMonitor, check_conservation, check_heating
from mlip.evaluation.checks.eos import check_eos, fit_eos, volume_curve
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.models.file.model_file import read_model
from tests.integrations.tiny import tiny_model

EIGHT = (1, 6, 8, 13, 14, 26, 29, 79)
RATIOS = np.geomspace(0.2, 3, 120)
SOUND = 3 * (np.exp(-6 * (RATIOS - 1)) - 2 * np.exp(-3 * (RATIOS - 1)))


def dip(at, depth):
    return depth * np.exp(-(((RATIOS - at) / 0.05) ** 2))


def nitrogen(calculator):
    return Atoms("N2", [(0, 0, 0), (0, 0, 1.2)], calculator=calculator)


def test_holes():
    assert find_hole(RATIOS, SOUND) is None
    assert find_hole(RATIOS, SOUND - dip(2.0, 0.5)) is None  # a second well, far out
    assert find_hole(RATIOS, SOUND - dip(0.3, 60)) is None  # a dip far up the wall
    assert RATIOS[find_hole(RATIOS, SOUND - dip(0.5, 40))] == pytest.approx(0.5, abs=0.03)
    assert RATIOS[find_hole(RATIOS, SOUND - dip(1.0, 20))] == pytest.approx(1.0, abs=0.03)
    assert find_hole(RATIOS, SOUND * np.nan) is not None


def calculator_with(path, elements, binding_energies):
    """Return a calculator with these binding energies, by element index. One far below zero makes a hole."""
    file = read_model(tiny_model(path / "model.safetensors", elements=elements, cohesion=False))
    for index, energy in binding_energies.items():
        file.tensors["binding_energies"][..., index] = energy
    return MLIPCalculator(file)


def test_a_model_with_a_hole_is_flagged_by_its_pair(tmp_path):
    finding, _ = check_dimers(calculator_with(tmp_path, (1, 8), {}).engine, {1, 8}, 10)
    assert (finding.level, "3 element pair" in finding.text) == (Level.PASS, True)
    # Two oxygen atoms fall by 18 eV, and one by 9.
    finding, (chart,) = check_dimers(calculator_with(tmp_path, (1, 8), {1: -9.0}).engine, {1, 8}, 10)
    assert finding.level == Level.FAIL
    assert list(chart.series) == ["O–O (hole)", "H–O", "H–H"]


@pytest.fixture
def eight_elements(tmp_path, monkeypatch):
    """Return a calculator with 36 pairs, which count as many, and holes in the 15 that have Al or Cu."""
    monkeypatch.setattr(dimers, "SCANNED_IN_FULL", 4)
    return calculator_with(tmp_path, EIGHT, {3: -17.0, 6: -25.0})


def test_batched_and_rough_scans_agree_with_single_dimers(eight_elements):
    pairs = [(1, 1), (1, 79), (6, 8), (8, 26), (14, 29), (26, 79)]  # a whole batch and a part of one
    full, rough = (
        {pair: curve for batch in scan(eight_elements.engine, pairs, stride) for pair, curve in batch.items()}
        for stride in (1, ROUGH_STRIDE)
    )
    for pair in pairs:
        distances, energies = full[pair][[0, 50, 90, -1]].T
        alone = np.array([eight_elements.get_potential_energy(Atoms(pair, [(0, 0, 0), (d, 0, 0)])) for d in distances])
        np.testing.assert_allclose(energies, alone - alone[-1], rtol=1e-5, atol=1e-4)
        np.testing.assert_allclose(rough[pair][:90], full[pair][:90], rtol=0.02, atol=0.3)


def test_of_many_holes_the_worst_are_named_and_the_rest_counted(eight_elements):
    finding, charts = check_dimers(eight_elements.engine, {1}, 60)
    assert finding.level == Level.FAIL
    assert "in 15 of 36 element pairs: Cu–Cu at" in finding.text
    assert "and 10 more. The elements with the most are Cu (8), Al (8)" in finding.text
    assert "incomplete" not in finding.text
    assert list(charts[0].series)[:3] == ["Cu–Cu (hole)", "Al–Cu (hole)", "Al–Al (hole)"]
    assert charts[-1].title == "Dimer curves 13–18 of 36, worst first"


def test_dimers_that_run_out_of_time_do_not_pass_and_keep_their_holes(eight_elements, tmp_path):
    finding, _ = check_dimers(eight_elements.engine, {29}, 0)
    assert (finding.level, "incomplete: time ran out after 27 of 36" in finding.text) == (Level.FAIL, True)
    assert check_dimers(calculator_with(tmp_path, EIGHT, {}).engine, {29}, 0)[0].level == Level.INCOMPLETE


@pytest.mark.parametrize("check", [check_conservation, check_heating])
def test_dynamics_that_runs_out_of_time_late_does_not_pass(check, monkeypatch):
    monkeypatch.setattr(dynamics, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # a second a step
    finding, _ = check(nitrogen(MorsePotential(r0=1.2, rho0=3, epsilon=5)), 1000, 209)
    assert (finding.level, "after 210 of 1,000 steps" in finding.text) == (Level.INCOMPLETE, True)


def test_a_relaxation_that_runs_out_of_time_does_not_pass():
    atoms = bulk("Cu", a=3.61)
    atoms.calc = EMT()
    finding, _ = check_eos(atoms, 0)
    assert (finding.level, "bulk modulus" in finding.text) == (Level.INCOMPLETE, True)


def test_forces_that_are_no_gradient_show_as_drift():
    class Pushed(MorsePotential):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["forces"] += 0.02 * atoms.get_momenta()

    assert check_conservation(nitrogen(MorsePotential(r0=1.2, rho0=2)), 200, 10)[0].level == Level.PASS
    finding, _ = check_conservation(nitrogen(Pushed(r0=1.2, rho0=2)), 200, 10)
    assert (finding.level, "drifts by" in finding.text) == (Level.FAIL, True)


@pytest.mark.parametrize(
    ("settings", "level", "words"),
    [
        ({"r0": 1.2, "rho0": 3, "epsilon": 5}, Level.PASS, "No collapse and no broken bond in 0.3 ps"),
        ({"r0": 3.5, "rho0": 0.5, "epsilon": 1}, Level.CAUTION, "broke atom 0 (N) loose"),
        ({"r0": 0.5, "rho0": 1, "epsilon": 1}, Level.FAIL, "collapsed atoms 0 (N) and 1 (N)"),
        ({"r0": 2.0, "rho0": 6, "epsilon": 1}, Level.FAIL, "blew up"),
    ],
)
def test_heating(settings, level, words):
    finding, _ = check_heating(nitrogen(MorsePotential(**settings)), 200, 10)
    assert finding.level == level
    assert words in finding.text


def test_a_proton_may_hop_but_the_skeleton_may_not_break():
    atoms = Atoms("OHOH", [(0, 0, 0), (0, 0, 1), (0, 0, 2.7), (1, 0, 0)])
    watch = StructureMonitor(atoms, 600)
    atoms.positions[1, 2] = 1.7
    assert watch.mishap() is None
    ethane = molecule("C2H6")
    watch = StructureMonitor(ethane, 600)
    ethane.positions[ethane.positions[:, 2] > 0, 2] += 1.5
    assert "broke the bond of atoms 0 (C) and 1 (C)" in watch.mishap().text


def test_vacuum_is_found_however_the_boundaries_are_declared():
    assert not has_vacuum(bulk("Cu")).any()
    assert has_vacuum(fcc111("Cu", (1, 1, 3), vacuum=5, periodic=True)).tolist() == [False, False, True]
    assert has_vacuum(molecule("H2O", vacuum=5, pbc=True)).all()
    assert has_vacuum(molecule("H2O")).all()


def test_the_equation_of_state_agrees_with_the_fit_of_ase():
    atoms = bulk("Cu", a=3.7, cubic=True)
    atoms.calc = EMT()
    curve, relaxed = volume_curve(atoms, 10)
    volume, _, modulus = EquationOfState(*curve.T, eos="birchmurnaghan").fit()
    state = fit_eos(curve)
    assert relaxed
    assert (state.volume, state.bulk_modulus) == pytest.approx((volume, modulus / units.GPa), rel=1e-4)
    assert fit_eos(curve[:4]) is None
    finding, _ = check_eos(atoms, 10)
    assert finding.level == Level.PASS
    assert "cell 3.590 × 3.590 × 3.590 Å), bulk modulus 134 GPa" in finding.text


def test_a_cell_that_shrinks_away_fails():
    atoms = bulk("Cu")
    atoms.calc = MorsePotential(r0=2.0, rho0=3)
    finding, _ = check_eos(atoms, 10)
    assert (finding.level, "changed its volume by -" in finding.text) == (Level.FAIL, True)
