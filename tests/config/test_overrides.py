import argparse
import dataclasses
import logging
import subprocess
import sys

import pytest
import yaml

from benchmarks.trainers import read_config
from mlip.cli.main import main
from mlip.cli.train import compose_jobs
from tests.ranks import ROOT


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.widht=3", ["model.widht", "did you mean model.width", "model.layers"]),
        ("+model.widht=3", ["model.widht", "model.width"]),
        ("+epochs=3", ["epochs", "trainer"]),
        ("model=mace", ["model=mace", "painn, schnet, tesseral"]),
        ("model=painn model.name=mace", ["mace", "painn, schnet, tesseral"]),
        ("optimizer=sgd", ["adamw, klsoap, muon, shampoo, soap"]),
        ("model.width=wide", ["model.width", "a whole number of at least 1"]),
        ("model.width=0", ["model.width=0", "at least 1"]),
        ("model.cutoff=nan", ["model.cutoff", "above 0"]),
        ("model=painn model.max_l=3", ["model.max_l", "tesseral"]),
        ("optimizer.lr=-1", ["optimizer.lr", "above 0"]),
        ("trainer.precision=float16", ["trainer.precision", "float32, float64, bf16"]),
        ("trainer.max_time=soon", ["trainer.max_time", "HH:MM:SS"]),
        ("trainer.tf32=perhaps", ["trainer.tf32", "true, false"]),
        ("data.energy_unit=joule", ["data.energy_unit", "kcal/mol"]),
        ("parallel=fsdp2 parallel.sharding=zero3", ["parallel.sharding", "full, grad_op, hybrid, none"]),
        ("parallel=fsdp1 parallel.wrap=layer", ["parallel.wrap", "block, size, root"]),
        ("parallel=ddp parallel.sharding=hybrid", ["parallel.sharding", "fsdp1"]),
        ("parallel=fsdp2 parallel.group_size=2", ["parallel.group_size", "hybrid"]),
        ("parallel=fsdp2 parallel.sharding=hybrid parallel.group_size=2", ["does not divide", "allowed: 1"]),
        ("parallel.mixed_precision=true trainer.precision=float64", ["bf16"]),
        ("finetune=lora", ["init_from"]),
        ("init_from=nowhere", ["nowhere", "does not exist"]),
        ("optimizer=shampoo model.base_width=8", ["not verified", "adamw"]),
        ("loss.energy=0 loss.forces=0 loss.stress=0", ["at least one"]),
        ("model=null", ["cannot read the settings"]),
        ("model.width", ["cannot read the settings"]),
        ("--multirun model.width=8,-8", ["model.width=-8"]),
    ],
)
def test_mistakes_exit_2_before_data_is_read(override, words, capsys, tmp_path):
    assert main(["train", "--datadir", str(tmp_path / "absent"), f"run_dir={tmp_path / 'run'}", *override.split()]) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ") and all(word in message for word in words), message
    assert list(tmp_path.iterdir()) == []


def test_text_is_converted_by_type():
    config = read_config(
        [
            "parallel.mixed_precision='False'",
            "trainer.compile=false",
            "trainer.max_time=01:00:30",
            "data.length_unit=BOHR",
        ]
    )
    assert config.parallel.mixed_precision is False
    assert (config.trainer.compile, config.trainer.max_seconds, config.data.length_unit) == ("false", 3630, "Bohr")


@pytest.mark.parametrize("order", ["D O F", "F D O", "O F D", "O F D O"])
def test_hydras_flags_work_in_any_order_with_an_awkward_datadir(order, capsys):
    path = "/data/é, a=b ${x}"
    words = {"D": ["--datadir", path], "O": ["seed=3"], "F": ["--cfg", "job", "--resolve"]}
    assert main(["train", *(word for part in order.split() for word in words[part])]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["data"]["path"], printed["seed"]) == (path, 3)


def test_a_sweep_gives_each_job_its_own_folder():
    jobs = compose_jobs(["seed=1,2", "--multirun", "run_dir=sweep é"])
    assert [(job.values["seed"], job.values["run_dir"]) for job in jobs] == [(1, "sweep é/0"), (2, "sweep é/1")]
    jobs = compose_jobs(["-m", "seed=1,2", "run_dir=s${seed}-w${model.width}"])
    assert [job.values["run_dir"] for job in jobs] == ["s1-w48", "s2-w48"]


def test_a_sweep_under_several_ranks_points_to_job_arrays(monkeypatch, capsys):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert main(["train", "--multirun", "seed=1,2"]) == 2
    assert "job array" in capsys.readouterr().err


def test_an_experiment_can_come_from_the_users_folder(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n- override /model: painn\nmodel: {width: 5}\n"
    )
    config = read_config(["--config-dir", str(tmp_path), "experiment=mine"])
    assert (config.model.name, config.model.width, config.model.layers) == ("painn", 5, 3)


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_option_composes(path):
    config = read_config([f"{path.parent.name}={path.stem}"])
    assert config.data.path == str(ROOT / "data/methanol")


def test_a_config_error_does_not_wait_for_torch(tmp_path):
    script = "import sys; from mlip.cli.main import main; main(['train', 'seed=x']); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/[mop]*/*.yaml")), ids=lambda path: path.stem)
def test_a_group_and_its_name_key_are_the_same_thing(path):
    group, name = path.parent.name, path.stem
    assert read_config([f"{group}={name}"]) == read_config([f"{group}.name={name}"])


def test_each_choice_brings_its_own_defaults():
    assert [read_config([f"optimizer.name={name}"]).optimizer.lr for name in ("soap", "AdamW")] == [0.008, 0.004]
    assert (read_config([]).model.width, read_config(["model.name=painn"]).model.width) == (48, 64)
    assert read_config(["model=painn", "model.max_l=null"]) == read_config(["model=painn"])


def test_a_preset_gives_another_architecture_the_keys_that_it_has():
    config = read_config(["model=painn", "experiment=accurate"])
    assert (config.model.name, config.model.width, config.model.layers, config.loss.forces) == ("painn", 64, 3, 1)


def test_the_large_preset_validates_within_an_epoch_on_few_new_formulas():
    config = read_config(["experiment=large"])
    assert config.trainer.validate_every * config.data.batch_size < 10**6
    assert (config.data.group_by, config.trainer.checkpoint_every) == (
        "auto",
        None,
    )  # by the clock
    assert config.data.valid_fraction < 0.01


def test_a_checked_config_is_frozen():
    config = read_config([])
    for section, key in (
        (config, "seed"),
        (config.model, "width"),
        (config.data, "energy_key"),
        (config.loss, "forces"),
    ):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(section, key, 1)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("data.group_by={a:5}", "data.group_by={'a': 5} is not possible; allowed: text"),
        ("data.group_by=[a,b]", "data.group_by=['a', 'b'] is not possible"),
        ("data.max_atoms=many", "a whole number of at least 1"),
        ("data.batchsize=1", "did you mean data.batch_size"),
        ("data.energy_key=E(PBE)", "data.energy_key=E(PBE): no frame has"),
        ("data.energy_key=énergie totale", "data.energy_key=énergie totale: no frame has"),
        ("data.energy_key='a,b'", "data.energy_key=a,b: no frame has"),
        ("data={energy_key:U}", "data.energy_key=U: no frame has"),
    ],
)
def test_every_command_reads_an_override_alike(word, expected, small_data, tmp_path, capsys):
    model = str(ROOT / "tests/fixtures/format-1/painn.safetensors")
    for command in (["train", f"run_dir={tmp_path}"], ["inspect"], ["evaluate", model, "--output", str(tmp_path)]):
        assert main([*command, word, "--datadir", str(small_data)]) == 2
        assert expected in capsys.readouterr().err, command


def test_a_runs_config_file_is_a_config_for_hydra(tmp_path):
    folder = ROOT / "tests/fixtures/format-1/runs/adamw/run"
    quiet = [f"hydra.run.dir={tmp_path}", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    config = read_config(["--config-path", str(folder), "--config-name", "config", "seed=9", *quiet])
    assert (config.model.name, config.model.width, config.optimizer.beta2, config.seed) == ("painn", 3, 0.97, 9)


def test_hydra_starts_where_argparse_checks_each_help_text_as_python_3_14_does(monkeypatch, capsys):
    unchecked = argparse._ActionsContainer.add_argument

    def checked(parser, *names, **options):
        action = unchecked(parser, *names, **options)
        if action.help:
            argparse.HelpFormatter("mlip")._expand_help(action)
        return action

    monkeypatch.setattr(argparse._ActionsContainer, "add_argument", checked)
    assert compose_jobs(["model.width=8"])[0].values == {"model.width": 8}
    # To print its help, Hydra points the root logger at this test's stdout, which later tests would find closed.
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    with pytest.raises(SystemExit):
        compose_jobs(["--hydra-help"])
    assert "Install or Uninstall shell completion" in capsys.readouterr().out
    assert argparse.ArgumentParser.add_argument is checked
