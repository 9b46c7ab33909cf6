import json
import signal

import pytest

import mlip
from mlip.evaluation.plots import Chart
from mlip.evaluation.tables import milli
from tests.faults import Fault, finished
from tests.samples import arguments, train


def without_charts(rank):
    Chart.image = lambda _: ""


def sweep(data, home, *overrides, prepare=without_charts, **options):
    words = ["train", "--multirun", *arguments(data, home / "sweep", "trainer.max_steps=4", *overrides)]
    return finished(words, logs=home, prepare=prepare, **options)


def table(job):
    """The words of each row."""
    return [line.split() for line in job.log().partition("The sweep's jobs")[2].splitlines() if line[2:3].isdigit()]


def test_a_job_that_diverges_is_recorded_and_the_rest_run(small_data, tmp_path):
    job = sweep(small_data, tmp_path, "optimizer.lr=1e30,0.01")
    assert job.status() == 1 and "Traceback" not in job.log()
    failed, done = table(job)
    assert failed[:5] == ["1", "optimizer.lr=1e+30", str(tmp_path / "sweep/0"), "failed", "-"]
    errors = json.loads((tmp_path / "sweep/1/metrics.json").read_text())["test"]
    assert done[3] == "done" and done[-2] == milli(errors["forces_rmse"]) and len(done) == 10
    assert "job 1 (optimizer.lr=1e+30): the loss or its gradient is not finite" in job.log()
    assert "not finite" in (tmp_path / "sweep/0/train.log").read_text()


@pytest.mark.parametrize(
    "override", ["init_from=null,nowhere", "data.energy_key=energy,typo", "trainer.device=cpu,cuda"]
)
def test_a_mistake_in_the_last_job_is_found_before_the_first_starts(
    override, small_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert train(small_data, tmp_path / "sweep", "--multirun", override) == 2
    assert "error: job 2 (" in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_a_folder_that_holds_another_run_is_found_before_the_first_job_starts(small_data, fit_only, tmp_path, capsys):
    assert train(small_data, tmp_path / "1", "seed=5", "trainer.max_steps=1") == 0
    assert train(small_data, tmp_path, "-m", "seed=0,1") == 2
    assert "seed: was 5, now 1" in capsys.readouterr().err
    assert not (tmp_path / "0").exists()


@pytest.mark.slow
def test_the_table_has_the_validation_error_of_the_model_that_was_kept(small_data, fit_only, tmp_path, capsys):
    words = "trainer.max_steps=6", "trainer.validate_every=1", "trainer.best_margin=1", "optimizer.lr=0.3"
    assert train(small_data, tmp_path, "-m", "seed=0,1", *words) == 0
    rows = capsys.readouterr().out.partition("The sweep's jobs")[2].splitlines()[-2:]
    for number, row in enumerate(rows):
        errors = mlip.evaluate(tmp_path / str(number), small_data / "valid.xyz").errors["valid"]
        assert row.split()[5] == milli(errors["forces_rmse"])


def test_a_job_may_start_from_an_earlier_ones_model(small_data, fit_only, tmp_path):
    assert train(small_data, tmp_path, "-m", f"init_from=null,{tmp_path / '0'}", "trainer.max_steps=1") == 0
    assert "before fine-tuning" in (tmp_path / "1/train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["building", "step", "evaluation", "report"])
def test_a_signal_stops_the_sweep_and_the_same_command_ends_it(phase, small_data, tmp_path):
    job = sweep(small_data, tmp_path, "seed=0,1", fault=Fault(phase, signal.SIGTERM))
    assert job.status() == 75
    assert [row[3:] for row in table(job)] == [["stopped"], ["not", "begun"]]
    job = sweep(small_data, tmp_path, "seed=0,1")
    assert job.status() == 0 and [row[3] for row in table(job)] == ["done", "done"]
