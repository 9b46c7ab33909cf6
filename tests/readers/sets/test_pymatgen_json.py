"""Test MPtrj and MatPES, whose stress is in kbar and positive under compression."""

import json

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.discovery.files import find_sources
from mlip.readers.sets import json_stream
from tests.data.samples import assert_same, labelled, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files

KBAR = 1 / 1602.1766
CELL, FORCES = [[4.0, 0, 0], [1, 5, 0], [0, 0, 5]], [[0.1, 0.2, -0.3], [-0.1, -0.2, 0.3]]
STRUCTURE = {
    "@class": "Structure",
    "lattice": {"matrix": CELL},
    "sites": [
        {"species": [{"element": "Sr", "occu": 1}], "abc": [0, 0, 0], "label": "Sr2+"},
        {"species": [{"element": "O", "occu": 1}], "abc": [0.5, 0.5, 0.2], "label": "O2-"},
    ],
}
MPTRJ = {
    "structure": STRUCTURE,
    "uncorrected_total_energy": -10.5,
    "corrected_total_energy": -11.2,
    "energy_per_atom": -5.6,
    "force": FORCES,
    "stress": [[1, 6, 5], [6, 2, 4], [5, 4, 3]],
    "bandgap": float("nan"),
    "mp_id": "mp-1",
}
MATPES = {
    "symmetry": {"symbol": "P1"},
    "structure": STRUCTURE,
    "energy": -10.5,
    "forces": FORCES,
    "stress": [1, 2, 3, 4, 5, 6],
    "matpes_id": "matpes-1",
    "formation_energy_per_atom": None,
    "provenance": {"original_mp_id": "mp-1"},
}
TEXTS = {
    "mptrj": json.dumps({"mp-1": {"mp-1-0-0": MPTRJ}, "mp-2": {"mp-2-0-0": MPTRJ}}),
    "matpes": json.dumps([MATPES] * 2, indent=1),
    "lines": f"{json.dumps(MATPES)}\n" * 2,
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_labels_and_identifiers(tmp_path, text):
    atoms = Atoms("SrO", [[0, 0, 0], [2.5, 2.5, 1]], cell=CELL, pbc=True)
    expected = labelled(atoms, energy=-10.5, forces=FORCES, stress=-np.arange(1, 7) * KBAR)
    assert_same(read(write_files(tmp_path, {"download": text}), energy_unit="Hartree"), [expected] * 2)
    assert [frame.info["mp_id"] for frame in raw_frames(tmp_path)] == ["mp-1"] * 2


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_block_may_end_anywhere(tmp_path, monkeypatch, text):
    whole = [repr(frame) for frame in raw_frames(write_files(tmp_path, {"a.json": text}))]
    for block in range(1, 20):
        monkeypatch.setattr(json_stream, "_BLOCK", block)
        assert [repr(frame) for frame in raw_frames(tmp_path)] == whole


def test_missing_labels_and_disordered_sites(tmp_path):
    disordered = json.loads(json.dumps(MATPES).replace('"occu": 1', '"occu": 0.5'))
    frame, step = steps(write_files(tmp_path, {"a.json": json.dumps([MATPES | {"stress": None}, disordered])}))
    assert "stress" not in frame.info and "ordered structure" in step.reason


def test_other_json_is_passed_over_with_a_warning_if_it_has_labels(tmp_path):
    others = {"settings": {"cutoff": 5}, "structure": STRUCTURE, "own": [{"structure": STRUCTURE, "forces": FORCES}]}
    write_files(tmp_path, {f"{name}.json": json.dumps(value) for name, value in (others | {"a": [MATPES]}).items()})
    sources, passed_over = find_sources(str(tmp_path))
    assert [source.name for source in sources] == ["a.json"]
    assert [name for name, why in passed_over.items() if why.may_be_frames] == ["own.json"]


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_file_cut_short(tmp_path, text):
    assert "a.json frame 1: the output is truncated" in refusal(write_files(tmp_path, {"a.json": text[:-60]}))
    assert len(read(tmp_path, skip_invalid=True)) == 1


def test_endless_nesting_is_refused(tmp_path):
    assert "nested too deeply" in refusal(write_files(tmp_path, {"a.json": '{"matpes_id": ' + "[" * 100_000}))


def test_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"a.json": TEXTS["matpes"], "b.jsonl": TEXTS["lines"]})


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_damage(tmp_path, text):
    check_damage(tmp_path, {"a.json": text}, examples=25)
