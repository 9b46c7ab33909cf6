"""A script that measures all that LAMMPS gets from a model, and ways to run and judge it."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.io import read

from mlip import MLIPCalculator
from tests.paths import ROOT
from tests.ranks import run

needs_lammps = pytest.mark.skipif(not importlib.util.find_spec("lammps"), reason="the lammps extra is not installed")
BAR = 1 / 1.6021765e6  # eV/Å³, by LAMMPS's own constant
SCRIPT = """\
units metal
boundary p p p
read_data alloy.data
variable model string "a model.safetensors"
pair_style mlip
pair_coeff * * ${model} &
    Au H Cu  # not the model's order, and no atom is H
"""
MEASURE = """\
compute virial all pressure NULL virial
compute each all pe/atom
include stresses
thermo_style custom step pe c_virial[*]
dump last all custom 1 atoms.dump id type x y z fx fy fz c_each c_stresses[*]
dump_modify last sort id format float %.17g
run 0
print "$(pe) $(c_virial[1]) $(c_virial[2]) $(c_virial[3]) $(c_virial[6]) $(c_virial[5]) $(c_virial[4])" file totals
"""


def assert_matches_ase(model="a model.safetensors"):
    """Compare what `MEASURE` wrote with ASE's results for the same structure, and return that."""
    dumped, columns = read("atoms.dump", format="lammps-dump-text"), np.loadtxt("atoms.dump", skiprows=9)
    symbols = np.array(["", "Au", "H", "Cu"])[columns[:, 1].astype(int)]
    atoms = Atoms(symbols, columns[:, 2:5], cell=dumped.cell, pbc=dumped.pbc)
    atoms.calc = MLIPCalculator(model, dtype="float64")
    energy, *pressure = np.loadtxt("totals")
    assert energy == pytest.approx(atoms.get_potential_energy(), abs=1e-9)
    np.testing.assert_allclose(columns[:, 5:8], atoms.get_forces(), atol=1e-9, rtol=0)
    np.testing.assert_allclose(columns[:, 8], atoms.get_potential_energies(), atol=1e-9, rtol=0)
    if atoms.pbc.any():
        stress = atoms.get_stress()
    else:  # a box too large for any image gives the virial of the cluster
        stress = 1000 * atoms.calc.get_stress(Atoms(symbols, atoms.positions, cell=atoms.cell * 10, pbc=True))
    assert np.abs(stress).min() > 1e-6
    np.testing.assert_allclose(-BAR * np.array(pressure), stress, atol=1e-9, rtol=0)
    by_atom = columns[:, [9, 10, 11, 14, 13, 12]].sum(0) / atoms.get_volume()
    np.testing.assert_allclose(BAR * by_atom, stress, atol=1e-9, rtol=0)
    return atoms


def mpirun(ranks, script, *words, cwd, program=("-m", "mlip")):
    command = [Path(sys.executable).with_name("mpirun"), "-n", ranks, sys.executable, *program, "lammps", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return run([*command, "--device", "cpu", "-screen", "none", *words], cwd=cwd, env=environment)
