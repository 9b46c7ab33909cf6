"""A run replaces only what it wrote itself, and needs nothing but a whole checkpoint to resume."""

import csv
import io
import resource
import shutil
import signal

import pytest

from tests.faults import Fault, finished, launched
from tests.ranks import wait_for
from tests.samples import arguments, train, write_data
from tests.workflows.fit_only import left_out
from tests.workflows.runs import contents, history, signal_at

pytestmark = pytest.mark.usefixtures("fit_only")

BUDGET = ["trainer.max_steps=6", "trainer.validate_every=1", "trainer.checkpoint_every=2"]
FILES = "config.yaml split.json metrics.csv model.safetensors predictions.xyz ranking.csv report.html metrics.json"
FILES += " verdict.json"


def command(data, folder, *overrides):
    return ["train", *arguments(data, folder, *BUDGET, *overrides)]


@pytest.fixture(scope="module")
def done(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("done")
    with left_out():
        assert train(small_data, folder, *BUDGET) == 0
    return folder


@pytest.fixture(scope="module")
def at_step_3(small_data, tmp_path_factory):
    home = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        signal_at(patch, 3)
        assert train(small_data, home / "run", *BUDGET) == 75
    return home / "run"


@pytest.mark.parametrize("name", [*FILES.split(), "checkpoints"])
def test_a_file_of_the_users_is_refused_before_anything_is_written(name, small_data, tmp_path, capsys):
    (tmp_path / name).write_text("mine\n")
    assert train(small_data, tmp_path, *BUDGET) == 2
    assert str(tmp_path) in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine\n")]


def test_the_users_copy_of_a_config_and_their_ranking_in_a_stopped_run_are_kept(
    small_data, at_step_3, tmp_path, capsys
):
    (tmp_path / "new").mkdir()
    shutil.copy(at_step_3 / "config.yaml", tmp_path / "new")
    (shutil.copytree(at_step_3, tmp_path / "stopped") / "ranking.csv").write_text("name,rank\n")
    for name, file in (("new", "config.yaml"), ("stopped", "ranking.csv")):
        before = contents(tmp_path / name)
        assert train(small_data, tmp_path / name, *BUDGET) == 2
        assert f"holds {file}, which mlip did not write" in capsys.readouterr().err
        assert contents(tmp_path / name) == before


def test_a_finished_model_outlives_a_purge_of_its_checkpoints(small_data, done, tmp_path, capsys):
    run = shutil.copytree(done, tmp_path / "run")
    (run / "metrics.json").unlink()
    for folder in run.glob("checkpoints/*"):
        shutil.rmtree(folder)
    before = contents(run)
    assert train(small_data, run, *BUDGET, "seed=1") == 2
    assert "no checkpoint to resume from" in capsys.readouterr().err
    assert contents(run) == before


def test_a_run_killed_before_its_first_checkpoint_starts_again(small_data, done, tmp_path):
    words = command(small_data, tmp_path / "run", "trainer.checkpoint_every=6")
    assert finished(words, logs=tmp_path, fault=Fault("step", signal.SIGKILL)).status() == -signal.SIGKILL
    assert (tmp_path / "run/model.safetensors").exists()
    assert train(small_data, tmp_path / "run", *BUDGET) == 0
    assert (tmp_path / "run/model.safetensors").read_bytes() == (done / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "phase", ["step", *(pytest.param(name, marks=pytest.mark.slow) for name in ("building", "checkpoint", "report"))]
)
def test_a_job_whose_folder_is_now_anothers_stops(phase, small_data, done, tmp_path):
    run = tmp_path / "run"
    with launched(command(small_data, run, "seed=1"), logs=tmp_path, fault=Fault(phase)) as job:
        wait_for(job.has_struck)
        shutil.rmtree(run)
        before = contents(shutil.copytree(done, run))
        job.signal(signal.SIGCONT)
        assert job.status() == 1
    assert "was removed or moved" in job.log() and "Traceback" not in job.log()
    assert contents(run) == before


def as_a_spreadsheet_saves(text, delimiter, decimal_mark, quoting=csv.QUOTE_MINIMAL):
    saved = io.StringIO()
    rows = ([cell.replace(".", decimal_mark) for cell in row] for row in csv.reader(text.splitlines()))
    csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows(rows)
    return "\ufeff" + saved.getvalue().rstrip()


SAVES = {
    "blank lines": lambda text: text.replace("\n", "\n\n") + ",,,\n",
    "quoted": lambda text: as_a_spreadsheet_saves(text, ",", ".", csv.QUOTE_ALL),
    "semicolons": lambda text: as_a_spreadsheet_saves(text, ";", ","),
    "half a row": lambda text: text + "1",
}


@pytest.mark.parametrize("save", SAVES)
def test_metrics_saved_by_another_program_resume_as_clean_ones(save, small_data, at_step_3, done, tmp_path, capsys):
    table = shutil.copytree(at_step_3, tmp_path / "run") / "metrics.csv"
    table.write_text(SAVES[save](table.read_text()), newline="")
    assert train(small_data, table.parent, *BUDGET) == 0
    assert "warning" not in capsys.readouterr().err
    assert history(table.parent) == history(done)


def test_the_users_notes_in_the_metrics_are_set_aside(small_data, at_step_3, done, tmp_path, capsys):
    table = shutil.copytree(at_step_3, tmp_path / "run") / "metrics.csv"
    table.write_text(edited := table.read_text() + "looks fine so far\n")
    assert train(small_data, table.parent, *BUDGET) == 0
    assert "kept as metrics-edited-1.csv" in capsys.readouterr().err
    assert table.with_name("metrics-edited-1.csv").read_text() == edited
    assert history(table.parent) == history(done)


@pytest.mark.parametrize(
    ("fate", "mode", "elements"),
    [
        ("is gone", "lora", ("Cu", "Ag")),
        pytest.param("has changed", "readout", ("Cu", "Au"), marks=pytest.mark.slow),
        pytest.param("has changed", "full", ("Cu", "Ag"), marks=pytest.mark.slow),
    ],
)
def test_a_fine_tune_resumes_without_the_model_that_it_began_with(
    fate, mode, elements, small_data, done, tmp_path, monkeypatch, capsys
):
    source, data = shutil.copytree(done, tmp_path / "source"), write_data(tmp_path / "data", elements=elements)
    settings = [f"init_from={source}", f"finetune={mode}"]
    assert train(data, tmp_path / "whole", *BUDGET, *settings) == 0
    signal_at(monkeypatch, 3)
    assert train(data, tmp_path / "run", *BUDGET, *settings) == 75
    shutil.rmtree(source)
    if fate == "has changed":
        assert train(small_data, source, "model=schnet", "trainer.max_steps=1") == 0
    assert train(data, tmp_path / "run", *BUDGET, *settings) == 0
    assert f"{fate} since the run began" in capsys.readouterr().err
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_resume_that_names_another_starting_model_is_refused(small_data, done, tmp_path, capsys):
    assert train(small_data, tmp_path, "trainer.max_steps=1", f"init_from={done}") == 0
    assert train(small_data, tmp_path, "trainer.max_steps=2", f"init_from={done / 'checkpoints/step-2'}") == 2
    assert "init_from (checksum): was" in capsys.readouterr().err


def limit_file_size(rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


def test_a_limit_on_file_size_is_explained_with_the_path(small_data, done, tmp_path):
    job = finished(command(small_data, tmp_path / "run"), logs=tmp_path, prepare=limit_file_size)
    assert job.status() == 1
    assert "ulimit -f" in job.log() and "model.safetensors" in job.log() and "Traceback" not in job.log()
