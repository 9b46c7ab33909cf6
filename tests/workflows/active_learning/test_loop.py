import csv
import json
import os
import shutil
import signal

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.constraints import FixAtoms

import mlip
from mlip.models.file.model_file import read_model
from mlip.workflows.active_learning.folder import LoopFolder
from tests.ranks import python, wait_for
from tests.samples import conditioned_frames, labelled
from tests.workflows.active_learning.learning import is_alive

EVERY_LABEL = "energy", "forces", "stress"


def rounds(learning):
    with (learning.folder / "rounds.csv").open() as file:
        return list(csv.DictReader(file))


def test_rounds_skip_failed_labels_keep_the_test_frames_and_can_be_carried_on(learning, capsys):
    faults = "learn.calculator_options.faults={0:raise,1:raise,2:garbage,4:raise,6:garbage}"
    assert learning.run(faults) == 0
    assert "frame 0 is skipped: RuntimeError: SCF did not converge" in capsys.readouterr().err
    assert "NaN or inf" in (learning.folder / "round-1/computed/frame-0002.failed").read_text()
    assert len(learning.paid()) == 4  # frame 1 had luck with its second try, and frame 2 gave garbage twice
    assert learning.run(faults) == 0
    assert len(learning.paid()) == 4 and learning.status() == "budget"
    assert learning.run("learn.rounds=2") == 0
    assert (len(set(learning.paid())), len(learning.paid())) == (7, 9)  # one again, since the options have changed

    assert [(row["new_labels"], row["missing"]) for row in rounds(learning)] == [("0", "0"), ("2", "2"), ("4", "0")]
    assert (learning.folder / "rounds.png").read_bytes().startswith(b"\x89PNG")
    first, last = (read_model(learning.folder / place).provenance for place in ("round-0/run", "."))
    assert last["frames"] == {"train": 8 + 6, "valid": 1, "test": 1}
    assert last["init_from"]["model"] == str(learning.folder / "round-1/run/model.safetensors")
    assert last["fingerprints"]["test"] == first["fingerprints"]["test"]
    (test,) = ase.io.read(learning.folder / "data/test.traj", ":")
    for atoms in learning.new_frames(1) + learning.new_frames(2):
        assert not atoms.info["MLIP_origin"].endswith(test.info["MLIP_origin"])
        for name, values in labelled(atoms.copy(), *EVERY_LABEL).calc.results.items():
            np.testing.assert_allclose(atoms.calc.results[name], values, atol=1e-6)
    error = mlip.evaluate(learning.folder).errors["test"]["forces_rmse"]
    assert error == pytest.approx(float(rounds(learning)[-1]["forces_rmse_test"]))


def test_a_signal_while_labelling_exits_75_and_costs_no_label(learning, quick, capsys):
    assert learning.run("learn.calculator_options.faults={2:SIGTERM}") == 75
    assert "the same command carries on" in capsys.readouterr().err
    assert len(learning.paid()) == 2
    assert learning.run() == 0
    assert len(set(learning.paid())) == len(learning.new_frames()) == 4
    assert learning.paid()[1] == learning.paid()[2] and len(learning.paid()) == 5  # shows that the first two still hold


@pytest.mark.slow
def test_a_process_that_is_killed_while_labelling_loses_and_repeats_no_label(learning):
    def process(*overrides):
        return python("-m", "mlip", *learning.words(*learning.calculator, *overrides))

    assert process("learn.calculator_options.faults={2:SIGKILL}").returncode == -signal.SIGKILL
    assert len(before := learning.paid()) == 2
    wait_for(lambda: not is_alive(int(learning.bill.with_name("program").read_text())), 10)
    assert (result := process()).returncode == 0, result.stderr
    assert learning.paid()[:2] == before
    assert list(dict.fromkeys(learning.paid())) == [
        f"{np.square(atoms.positions).sum():.5f}" for atoms in learning.new_frames()
    ]
    assert len(set(learning.paid())) == 4


@pytest.mark.slow
def test_dying_at_any_write_gives_the_same_model_and_loses_no_label(learning, quick, monkeypatch):
    class Death(BaseException):
        pass

    def replace(source, target):
        if (name := os.fspath(target)) not in died_at and "/run/" not in name and name.startswith(str(learning.folder)):
            died_at.append(name)
            raise Death
        real(source, target)

    shutil.copytree(learning.folder, start := learning.folder.with_name("start"))
    assert learning.run("learn.frames=2") == 0
    wanted, real, died_at = read_model(learning.folder).tensors, os.replace, []
    shutil.rmtree(learning.folder)
    start.rename(learning.folder)
    learning.bill.unlink()
    monkeypatch.setattr(os, "replace", replace)
    while True:
        try:
            assert learning.run("learn.frames=2") == 0
            break
        except Death:
            continue
    assert len(died_at) >= 10
    assert len(learning.paid()) == 2
    assert all(tensor.equal(wanted[name]) for name, tensor in read_model(learning.folder).tensors.items())


@pytest.mark.slow
def test_a_calculator_that_always_fails_does_not_use_the_round_up(learning, quick, capsys):
    assert learning.run("learn.calculator_options.faults={" + ",".join(f"{n}:raise" for n in range(8)) + "}") == 1
    assert "every label of round 1 failed, the first with RuntimeError" in capsys.readouterr().err
    assert learning.by_hand() == 0
    failed, fresh = ((learning.folder / name / "to_label.xyz").read_text() for name in ("round-1-failed-1", "round-1"))
    assert failed != fresh


@pytest.mark.slow
def test_another_energy_zero_stops_the_loop_and_can_be_aligned(learning, quick, capsys):
    assert learning.run("learn.calculator_options.zero=-5") == 2
    assert "learn.align_energies=true" in capsys.readouterr().err
    assert learning.run("learn.calculator_options.zero=-5", "learn.align_energies=true") == 0
    assert len(set(learning.paid())) == 4
    for atoms in learning.new_frames():
        assert atoms.get_potential_energy() == pytest.approx(labelled(atoms.copy(), "energy").get_potential_energy())


def test_without_a_calculator_it_waits_and_takes_partial_and_late_results(learning, quick, capsys):
    to_label = learning.folder / "round-1/to_label.xyz"
    for _ in range(2):
        assert learning.by_hand("learn.rounds=2") == 0
        assert str(to_label) in capsys.readouterr().out
    selected = ase.io.read(to_label, ":")
    assert len(selected) == 4 and all(atoms.calc is None for atoms in selected) and learning.status() == "waiting"

    stranger = selected[0].copy()
    stranger.rattle(0.05)
    ase.io.write(to_label.parent / "labelled/frame-0000.xyz", labelled(stranger, *EVERY_LABEL))
    assert learning.by_hand("learn.rounds=2") == 2
    assert "with no relaxation" in capsys.readouterr().err

    ase.io.write(to_label.parent / "labelled/test.traj", [labelled(selected[n], *EVERY_LABEL) for n in (3, 0, 1)])
    assert learning.by_hand("learn.rounds=2") == 0
    assert "no label for frame 2" in capsys.readouterr().err

    ase.io.write(to_label.parent / "labelled/late.xyz", labelled(selected[2], *EVERY_LABEL))
    in_place = learning.folder / "round-2/to_label.xyz"
    ase.io.write(in_place, [labelled(atoms, *EVERY_LABEL) for atoms in ase.io.read(in_place, ":")])
    assert learning.by_hand("learn.rounds=2") == 0
    assert [row["new_labels"] for row in rounds(learning)] == ["0", "3", "5"]
    assert read_model(learning.folder).provenance["frames"] == {"train": 8 + 8, "valid": 1, "test": 1}


@pytest.mark.slow
def test_new_labels_get_the_chosen_head_and_the_state_of_their_start(unbegun, quick, capsys):
    frames = conditioned_frames(8)
    for head in "ab":
        (folder := unbegun.data / {"a": "01", "b": "T"}[head]).mkdir(parents=True)
        ase.io.write(folder / "train.xyz", [atoms for atoms in frames if atoms.info["head"] == head])
    assert unbegun.run("data.head_by=folder") == 2
    assert "data.head=NAME" in capsys.readouterr().err
    assert unbegun.run("data.head_by=folder", "data.head='01'", "learn.align_energies=false") == 0
    assert read_model(unbegun.folder).spec.conditions.heads == ("01", "T")
    for atoms in unbegun.new_frames():
        assert (atoms.info["head"], atoms.info["spin"]) == ("01", 1 + atoms.info["charge"])


def test_molecules_with_keys_units_and_fixed_atoms_of_their_own(unbegun, quick):
    frames = []
    for seed in range(4):
        atoms = molecule("H2O")
        atoms.rattle(0.03, seed)
        results = labelled(atoms.copy(), "energy", "forces").calc.results
        atoms.info["E"], atoms.arrays["F"] = (results[name] / ase.units.Hartree for name in ("energy", "forces"))
        atoms.set_constraint(FixAtoms([0]))
        frames.append(atoms)
    unbegun.data.mkdir()
    ase.io.write(unbegun.data / "train.xyz", frames)
    reading = "data.energy_key=E", "data.forces_key=F", "data.energy_unit=Hartree"
    assert unbegun.run(*reading, "learn.temperature=300") == 0
    for atoms in ase.io.read(unbegun.folder / "data/train.traj", ":") + unbegun.new_frames():
        assert atoms.constraints[0].index.tolist() == [0]
        assert min(np.abs(atoms.positions[0] - start.positions[0]).max() for start in frames) < 1e-7
        true = labelled(atoms.copy(), "energy", "forces").calc.results
        assert atoms.calc.results["energy"] == pytest.approx(true["energy"], abs=1e-5)
        np.testing.assert_allclose(atoms.calc.results["forces"], true["forces"], atol=1e-4)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("learn.calculator=ase.calculators.emt.Nothing", "cannot be imported"),
        ("learn.calculator=ase.calculators.emt", "is not a class or a function"),
        ("learn.calculator=builtins.dict", "not an ASE calculator"),
        ("learn.calculator=mlip.MLIPCalculator", "check learn.calculator_options"),
        ("data.split_seed=5", "began with other frames"),
        ("model.widht=3", "did you mean model.width"),
    ],
)
def test_mistakes_are_refused_before_any_work(learning, capsys, word, message):
    assert learning.by_hand(word) == 2
    assert message in capsys.readouterr().err
    assert not (learning.folder / "round-1").exists()


def test_folders_that_are_not_the_loops_to_write_in_are_refused(learning, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mlip.workflows.train.run_folder.CLAIM_SECONDS", 0)

    def refusal(*words):
        assert learning.run(*words) == 2
        return capsys.readouterr().err

    assert "is not a loop of mlip learn" in refusal(f"run_dir={learning.folder}/round-0/run")
    assert "is inside --datadir" in refusal("--datadir", str(tmp_path))
    with LoopFolder(learning.folder).acquire(0):
        assert "another job is at work" in refusal()
    (learning.folder / "learn.json").write_text(json.dumps({"format_version": 3}))
    assert "upgrade mlip" in refusal()
    assert not learning.paid()


def test_several_ranks_are_refused(learning, monkeypatch, capsys):
    launch = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    assert learning.run() == 2
    assert "runs in one process" in capsys.readouterr().err
