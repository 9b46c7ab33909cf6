"""Faults that a small mean error hides reach the verdict, and harmless ones do not."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk, fcc100, fcc111
from ase.io import write

import mlip
from mlip.config.schema import DataConfig
from mlip.core.findings import Level
from mlip.evaluation.breakdown.config_types import errors_by_type, judge_types
from mlip.evaluation.breakdown.differences import energy_differences, judge_differences
from mlip.evaluation.breakdown.slabs import judge_slabs, surface_energies
from mlip.evaluation.grouping import read_together
from mlip.evaluation.verdict import judge_errors
from mlip.parallel.world import World
from mlip.preparation.evaluation_sets import load_sets
from mlip.preparation.prepare import load_dataset
from mlip.scoring.metrics import METRICS
from mlip.scoring.scores import Scores, score_sets
from tests.evaluation.pages import HOSTILE, Page
from tests.integrations.tiny import alloy, tiny_model


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mlip.load(tiny_model(tmp_path_factory.mktemp("model") / "model.safetensors"), dtype="float64")


def scored(model, reference, predicted, structures=None, force=None, **info):
    """Return the scores of a model that predicts these energies, in meV/atom. Each `info` has a value a frame."""
    structures = structures or [alloy(seed) for seed in range(len(reference))]
    for index, atoms in enumerate(structures):
        atoms.info |= {"REF_energy": len(atoms) * reference[index] / 1000} | {key: info[key][index] for key in info}
        if force is not None:
            atoms.arrays["REF_forces"] = np.full((len(atoms), 3), force)
    write("test.xyz", structures)
    engine = model.calculator().engine
    (scores,) = score_sets(engine, load_sets(DataConfig("test.xyz"), model.cutoff).sets, World(), 1000)
    errors, sums = (np.array(predicted) - reference) / 1000, np.zeros_like(scores.sums)
    sums[:, METRICS.index("energy_per_atom")] = np.column_stack([np.ones(len(errors)), abs(errors), errors**2])
    return Scores(**vars(scores) | {"sums": sums, "energy": scores.frames.sizes * np.array(predicted) / 1000})


def test_differences_are_those_of_all_pairs_of_like_frames(model):
    reference, predicted = np.random.default_rng(0).normal(0, 20, (2, 14))
    structures = [alloy(seed).repeat((1, 1, 1 + seed % 2)) for seed in range(12)] + [alloy(12)[1:], alloy(13)[1:]]
    scores = scored(model, reference, predicted, structures, config_type=["a"] * 7 + ["b"] * 7)
    groups = {(group.config_type, group.formula): group for group in energy_differences(scores)}
    members = {("a", "Au3Cu5"): range(7), ("b", "Au3Cu5"): range(7, 12), ("b", "Au3Cu4"): range(12, 14)}
    assert groups.keys() == members.keys()
    for key, group in groups.items():
        pairs = np.array(list(itertools.combinations(members[key], 2)))
        true, found = (np.diff(values[pairs]).ravel() for values in (reference, predicted))
        assert 1000 * group.rmse == pytest.approx(np.sqrt(np.mean((found - true) ** 2)))
        assert 1000 * group.spread == pytest.approx(np.sqrt(np.mean(true**2)))
        assert (group.pairs, group.wrong_pairs) == ((abs(true) > 2).sum(), ((abs(true) > 2) & (true * found < 0)).sum())


@pytest.mark.parametrize(
    ("reference", "predicted", "force", "level", "words"),
    [
        ([0, 8, 60, 90], [7, 1, 60, 90], 0.0, Level.CAUTION, "lowest is test.xyz frame 1, which the data puts 8.00"),
        ([0, 8, 60, 90], [7, 1, 60, 90], 1.0, Level.PASS, "5 of 6 pairs"),  # snapshots of dynamics
        ([0, 1, 60, 90], [1, 0, 60, 90], 0.0, Level.PASS, "5 of 5 pairs"),  # nearly degenerate
        ([0, 4], [4, 0], 1.0, Level.NOTE, "0 of 1 pair"),  # too few to tell
        ([0, 3, 6, 9], [9, 6, 3, 0], 1.0, Level.CAUTION, "wrong order in 6 of 6 pairs"),
        (range(12), range(12, 0, -1), 1.0, Level.FAIL, "wrong order"),
    ],
)
def test_the_order_of_energies(model, reference, predicted, force, level, words):
    (finding,) = judge_differences(energy_differences(scored(model, list(reference), list(predicted), force=force)))
    assert (finding.level, words in finding.text) == (level, True)


@pytest.mark.parametrize(
    ("spread", "errors", "level"),
    [
        (4, [5, -5], Level.FAIL),
        (4, [3, -3], Level.CAUTION),
        (4, [5, 5], Level.CAUTION),  # the differences are right
        (4, [1, -1], Level.PASS),
        (0.3, [0.5, -0.5], Level.PASS),  # there is nothing to tell apart
    ],
)
def test_the_energy_error_is_compared_with_the_spread(model, spread, errors, level):
    reference = spread * np.resize([1.0, 1, -1, -1], 12)
    (finding,) = judge_errors([], [scored(model, reference, reference + np.resize(errors, 12))])
    assert finding.level == level
    assert ("a constant would do better" in finding.text) == (level > Level.PASS and errors[0] > spread)


@pytest.mark.parametrize(
    ("frames", "error", "offset", "level"),
    [(5, 15, 0, Level.CAUTION), (5, 60, 0, Level.FAIL), (2, 15, 0, Level.PASS), (5, 2, 200, Level.PASS)],
)
def test_each_config_type_is_judged(model, frames, error, offset, level):
    reference, errors = 100.0 * np.arange(20), np.where(np.arange(20) < frames, np.resize([error, -error], 20), 0)
    scores = scored(model, reference, reference + errors + offset, config_type=np.where(errors, "rare", "common"))
    (finding,) = judge_types([errors_by_type(scores)])
    assert finding.level == level
    assert (f"config_type rare on test, the energy RMSE is {error}.0" in finding.text) == (level > Level.PASS)


def slab_energy(slab, per_area, of_bulk=-3.0):
    """Return the energy of a slab with this surface energy in J/m², and this energy in eV for a bulk atom."""
    return of_bulk * len(slab) + 2 * np.linalg.norm(np.cross(*slab.cell[:2])) * per_area / 16.0218


@pytest.mark.parametrize(
    ("data", "predicted", "level", "words"),
    [
        ((2.8, 3.0), (2.95, 2.85), Level.CAUTION, "wrong lowest surface: it puts train.xyz frame 2 at 2.85"),
        ((2.8, 3.0), (2.85, 2.95), Level.PASS, "within 0.05 J/m²"),
        ((2.8, 2.82), (2.82, 2.8), Level.PASS, "within 0.02 J/m²"),
        ((2.8, 3.0), (2.0, 3.0), Level.CAUTION, "is 2.00 J/m², where the data has 2.80"),
    ],
)
def test_the_lowest_surface_is_found_among_the_training_slabs_of_any_size(data, predicted, level, words):
    thin, thick = fcc111("Cu", (1, 1, 4), vacuum=6), fcc100("Cu", (2, 1, 9), vacuum=6, periodic=True)
    frames = [bulk("Cu", cubic=True), thin, thick, bulk("Cu", a=3.7)]
    labels, predictions = (
        np.array([-12.0, slab_energy(thin, first), slab_energy(thick, second), -2.9])
        for first, second in (data, predicted)
    )
    for atoms, energy in zip(frames, labels, strict=True):
        atoms.info = {"REF_energy": energy}
    Path("data").mkdir()
    write("data/train.xyz", frames[:3])
    write("data/test.xyz", frames[3:])
    related = read_together(list(load_dataset(DataConfig("data"), 4.0).tests.values()), [29])
    slabs = surface_energies(related, lambda some: predictions[some.column("frame")])
    assert [slab.data for slab in slabs] == pytest.approx(data, abs=1e-4)
    assert [slab.model for slab in slabs] == pytest.approx(predicted, abs=1e-4)
    (finding,) = judge_slabs(slabs)
    assert (finding.level, words in finding.text) == (level, True)


def test_a_wrong_surface_reaches_the_verdict_the_page_and_the_file_for_pipelines(model):
    frames = [bulk("Cu", cubic=True), fcc111("Cu", (1, 1, 4), vacuum=6), fcc100("Cu", (1, 1, 9), vacuum=6)]
    of_bulk, *of_slabs = (one["energy"] for one in model.predict(frames))
    frames[0].info, slabs = {"REF_energy": of_bulk}, frames[1:]
    own = [
        (energy - slab_energy(slab, 0, of_bulk / 4)) / slab_energy(slab, 1, 0)
        for slab, energy in zip(slabs, of_slabs, strict=True)
    ]
    for slab, label in zip(slabs, (2.0, 1.0) if own[0] < own[1] else (1.0, 2.0), strict=True):
        slab.info = {"REF_energy": slab_energy(slab, label, of_bulk / 4), "config_type": HOSTILE}
    evaluation = mlip.evaluate(model, frames, output="evaluation")

    written = json.loads(Path("evaluation/verdict.json").read_text())
    assert (written["verdict"], written["level"], written["checks"]) == (evaluation.verdict, evaluation.level, {})
    assert [(one["level"], one["text"]) for one in written["findings"]] == evaluation.findings
    assert sorted(slab["model"] for slab in written["slabs"]) == pytest.approx(sorted(own), abs=1e-3)
    assert {kind["config_type"]: kind["frames"] for kind in written["config_types"]} == {HOSTILE: 2, None: 1}
    assert [(group["formula"], group["frames"]) for group in written["energy_differences"]] == [("Cu", 2)]
    assert "wrong lowest surface" in Page().text and HOSTILE in Page().text and "script" not in Page().tags
