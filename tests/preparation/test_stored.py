"""Data is cleaned, split, fitted and audited once, and a stored result is never a stale one."""

import dataclasses
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ase.constraints import FixAtoms

from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.core.conditions import Conditions, State
from mlip.data.frames import Frames
from mlip.preparation import stored, survey
from mlip.preparation.prepare import prepare
from mlip.system.locks import Lock
from tests.data.samples import (
    CUTOFF,
    config,
    crystals,
    labelled,
    load,
    lone_atom,
    molecules,
    refusal,
    warnings_of,
    write,
)
from tests.faults import finished
from tests.samples import arguments, train, write_conditioned_data


@pytest.fixture
def steps(monkeypatch):
    """Return a list that gains "audit" or "fit" whenever that step runs."""
    calls = []

    def count(step, name):
        original = getattr(survey, name)
        monkeypatch.setattr(survey, name, lambda *given: (calls.append(step), original(*given))[1])

    count("audit", "audit_labels")
    count("fit", "compute_statistics")
    return calls


@pytest.fixture
def data(tmp_path):
    """Return a folder that gives masks, weights, lone atoms, outliers, two heads, two states and findings."""
    folder, frames = write_conditioned_data(tmp_path / "data"), crystals(8)
    for atoms in frames:
        atoms.info |= {"head": "a", "config_type": "bulk"}
        atoms.set_constraint(FixAtoms([0]))
        atoms.calc.results["forces"][0] = 0
    frames[3].calc.results["forces"][1] = 900
    write(folder / "train-bulk.xyz", frames)
    return folder


def prepared(path, cutoff=CUTOFF, known=Conditions(), **settings):  # noqa: B008
    return prepare(config(path, settings), cutoff, known=known)


def contents(value):
    """Return all that `value` holds, with its types, in a form that == compares exactly."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Frames):
        return contents([value.store.folder, value.rows, value.replaced, value.masks_fixed, value.heads])
    if dataclasses.is_dataclass(value):
        return type(value), [contents(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple):
        return type(value), [contents(one) for one in (value.items() if isinstance(value, dict) else value)]
    return type(value), value


def results_in(cache):
    return [path for path in cache.glob("*/prepared/*") if not path.suffix]


def test_a_loaded_dataset_is_the_fresh_one_exactly(data, steps):
    fresh, loaded = (prepared(data, config_type_weights={"bulk": 0.5}) for _ in range(2))
    assert steps == ["audit", "fit"] and contents(loaded) == contents(fresh)
    assert fresh.findings and fresh.outliers.reasons and fresh.statistics.lone_atoms and fresh.train.masks_fixed


def test_a_refusal_is_repeated_word_for_word(tmp_path, steps):
    frames = [labelled(one, energy=one.get_potential_energy(), forces=-one.get_forces()) for one in molecules(40)]
    write(tmp_path / "a.xyz", frames)
    assert "data.forces_sign=-1" in refusal(tmp_path) == refusal(tmp_path) and steps == ["audit", "fit"]
    assert warnings_of(load(tmp_path, accept=["forces_sign"]))[0].endswith("data.accept lets this pass.")


def test_every_setting_is_in_the_key_but_those_of_sampling(data, steps, monkeypatch):
    prepared(data)
    kept = prepared(data, batch_size=3, max_atoms=9, head_weights={"b": 3})
    assert len(steps) == 2 and (kept.config.batch_size, kept.config.head_weights) == (3, {"b": 3})
    for settings in ({"split_seed": 1}, {"accept": ["outliers"]}, {"head_weights": {"b": 0}}, {"cutoff": 3.5}):
        steps.clear()
        prepared(data, **settings)
        assert steps == ["audit", "fit"], settings

    later = dataclasses.make_dataclass("Later", [("new_key", int, 0)], bases=(DataConfig,), frozen=True)
    steps.clear()
    for value in (0, 1, 0):
        prepare(later(path=str(data), new_key=value), CUTOFF)
    assert steps.count("audit") == 2


def test_other_code_and_other_frames_are_judged_anew(data, steps, monkeypatch):
    prepared(data)
    monkeypatch.setattr(stored, "_CODE", ["another release"])
    prepared(data)
    write(data / "train-bulk.xyz", crystals(8))
    assert not prepared(data).train.masks_fixed and steps.count("audit") == 3


def test_the_files_passed_over_and_a_models_conditions_are_never_stale(tmp_path, cache):
    write(tmp_path / "a.xyz", [*molecules(10), lone_atom("H", -500.0)])
    prepared(tmp_path)
    shutil.copy(tmp_path / "a.xyz", tmp_path / "b.xyz")
    models = Conditions(), Conditions(("x", "y"), (State(),)), Conditions(("x",), (State(1, 2),))
    in_turn = [prepared(tmp_path, known=known) for known in models]
    assert "duplicate" in warnings_of(in_turn[0])[0] and in_turn[2].train.column("charge").all()
    for known, dataset in zip(models, in_turn, strict=True):
        shutil.rmtree(dataset.frames.store.folder / "prepared")
        assert contents(prepared(tmp_path, known=known)) == contents(dataset)


@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: content.replace(b"train", b"trair")])
def test_a_damaged_result_is_computed_again(data, cache, steps, damage):
    fresh = prepared(data)
    largest = max(results_in(cache), key=lambda path: path.stat().st_size)
    largest.write_bytes(damage(largest.read_bytes()))
    assert contents(prepared(data)) == contents(prepared(data)) == contents(fresh)
    assert steps == ["audit", "fit", "audit"]


def test_a_folder_that_cannot_be_written_and_a_frozen_holder_only_cost_time(data, cache):
    fresh, paths = prepared(data), results_in(cache)
    for path in paths:
        path.unlink()
    with Lock(paths[0].with_suffix(".lock")).acquire(0):
        assert contents(prepare(fresh.config, CUTOFF, stall_timeout=0.1).statistics) == contents(fresh.statistics)
    shutil.rmtree(paths[0].parent)
    paths[0].parent.touch()  # permissions do not stop root
    assert contents(prepared(data)) == contents(fresh)


def test_callers_wait_for_the_one_that_computes(data, steps, monkeypatch):
    monkeypatch.setattr(survey, "clean", lambda *given, clean=survey.clean: (time.sleep(0.3), clean(*given))[1])
    with ThreadPoolExecutor(3) as pool:
        assert len({dataset.fingerprint for dataset in pool.map(prepared, [data] * 3)}) == 1
    assert steps == ["audit", "fit"]


def test_old_results_make_way_and_all_go_with_their_cache(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(stored, "KEPT_FILES", 5)
    write(tmp_path / "a.xyz", molecules(10))
    for seed in range(3):
        prepared(tmp_path, split_seed=seed)
    assert 2 <= len(results_in(cache)) <= 3
    (tmp_path / "a.xyz").unlink()
    assert main(["cache", "--prune"]) == 0 and not list(cache.glob("v*"))


@pytest.mark.parametrize("kind", ["plain", pytest.param("conditioned", marks=pytest.mark.slow)])
def test_inspecting_a_start_a_resume_and_an_evaluation_audit_once(kind, small_data, tmp_path, steps):
    data = shutil.copytree(small_data.with_name(kind), tmp_path / "data")
    assert main(["inspect", "--datadir", str(data), "--cutoff", "4"]) == 0
    for count in (1, 2):  # the run's files are among those passed over
        assert train(data, data / "run", f"trainer.max_steps={count}") == 0
    assert main(["evaluate", str(data / "run"), "--output", str(tmp_path / "out")]) == 0
    assert steps == ["audit", "fit"]


@pytest.mark.slow
def test_a_resumed_fine_tune_audits_neither_its_own_frames_nor_the_replayed(small_data, data, tmp_path, steps):
    assert train(small_data, tmp_path / "start", "trainer.max_steps=1") == 0
    words = f"init_from={tmp_path / 'start'}", f"replay={small_data}"
    assert train(data, tmp_path / "run", *words, "trainer.max_steps=1") == 0
    steps.clear()
    assert train(data, tmp_path / "run", *words, "trainer.max_steps=2") == 0
    assert "audit" not in steps


def announce_audits(rank):
    audit = survey.audit_labels
    survey.audit_labels = lambda *given: (print("AUDITING", flush=True), time.sleep(0.5), audit(*given))[2]


@pytest.mark.slow
def test_one_rank_of_a_first_start_audits(small_data, tmp_path):
    words = ["train", *arguments(small_data, tmp_path / "run", "trainer.device=cpu", "trainer.max_steps=1")]
    job = finished(words, words, logs=tmp_path, prepare=announce_audits)
    assert job.statuses() == [0, 0] and (job.log(0) + job.log(1)).count("AUDITING") == 1
