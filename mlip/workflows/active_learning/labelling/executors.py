"""Give each frame one try, in local processes by loky or in a job array of Slurm by submitit."""

import hashlib
import logging
import math
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from mlip.config.learning import LearnConfig
from mlip.core.errors import TrainingError, UserError, first_line
from mlip.system.liveness import POLL_SECONDS
from mlip.system.signals import stop_request
from mlip.workflows.active_learning.labelling.task import Task

log = logging.getLogger(__name__)

A_DAY = 24 * 3600.0  # the time limit of a local calculation, unless the user gives one
LONGEST_ARRAY = 1000  # that Slurm allows by default
LONGEST_POLL, LONGEST_SILENCE = 30, 3600  # seconds between two questions to Slurm, and with no answer


class _Try(NamedTuple):
    worker: Any
    task: Task
    place: Path
    deadline: float


class Processes:
    """Each worker is a pool of its own, so that one can crash or be ended while the others carry on."""

    def __init__(self, learn: LearnConfig) -> None:
        self.workers, self.seconds, self.idle = learn.workers or 1, learn.seconds or A_DAY, list[Any]()

    def close(self) -> None:
        while self.idle:
            self.idle.pop().shutdown()

    def run(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield each task when its try has ended."""
        waiting, busy = list(tasks), dict[Future[None], _Try]()
        try:
            while waiting or busy:
                while waiting and len(busy) < self.workers:
                    worker, task = self.idle.pop() if self.idle else self._new_worker(), waiting.pop(0)
                    begun = _Try(worker, task, task.begin(), time.monotonic() + self.seconds)
                    busy[worker.submit(task.compute, begun.place)] = begun
                done = wait(busy, POLL_SECONDS, FIRST_COMPLETED).done
                stop_request().raise_if_set()  # first, since a scheduler signals the workers too
                for future in [one for one in busy if one in done or time.monotonic() > busy[one].deadline]:
                    self._end(busy[future], future)
                    yield busy.pop(future).task
        finally:
            for begun in busy.values():
                begun.worker.shutdown(kill_workers=True)
                if not begun.task.result.exists():  # a stop is no fault of the frame
                    shutil.rmtree(begun.place, ignore_errors=True)

    def _end(self, begun: _Try, future: Future[None]) -> None:
        if not future.done():
            (begun.place / ".error").write_text(f"it took longer than learn.time_limit, {self.seconds:g} s")
        elif isinstance(error := future.exception(), OSError):  # the labels could not be written
            raise error
        elif not error:
            return self.idle.append(begun.worker)
        begun.worker.shutdown(kill_workers=True)

    def _new_worker(self) -> Any:
        from loky import ProcessPoolExecutor, cpu_count

        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(cpu_count() // self.workers, 1)))}
        env = threads if self.workers > 1 else None
        return ProcessPoolExecutor(1, initializer=_serve, initargs=(os.getpid(),), env=env)


def _serve(driver: int) -> None:
    """Have this worker, and the programs that it starts, end with the loop even if that is killed."""

    def attend() -> None:
        while os.getppid() == driver:
            time.sleep(POLL_SECONDS)
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    threading.Thread(target=attend, daemon=True).start()


class Slurm:
    """Jobs outlive the loop, and leave their labels on disk. It finds them again by their name."""

    def __init__(self, learn: LearnConfig, loop: Path) -> None:
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise UserError("learn.slurm is set, and there is no sbatch here; run the loop where it can submit jobs")
        self.learn, self.folder = learn, loop.absolute() / "jobs"
        self.name = f"mlip-{hashlib.sha256(os.fsencode(loop.resolve())).hexdigest()[:8]}"
        if (queue := self._queue()).returncode:
            raise UserError(f"learn.slurm is set, and Slurm does not answer: {queue.stderr.strip()}")

    def close(self) -> None:
        if self._queue().stdout:
            log.info("The jobs go on, and their labels will count. To end them: scancel --name=%s", self.name)

    def await_earlier_jobs(self) -> None:
        if self._queue().stdout:
            log.info("Waiting for the jobs of an earlier command. To end them: scancel --name=%s", self.name)
            list(self._ended([]))

    def run(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield each task when it has its labels, or else when all jobs have ended."""
        tasks = tasks[:LONGEST_ARRAY]  # the caller comes back with the rest
        before = [len(task.tries()) for task in tasks]
        self._submit(tasks)
        log.info("Submitted %d frames as the jobs named %s", len(tasks), self.name)
        yield from self._ended(tasks)
        if before == [len(task.tries()) for task in tasks]:
            raise TrainingError(f"the jobs ended before they began to compute; their output is in {self.folder}")

    def _submit(self, tasks: Sequence[Task]) -> None:
        import submitit

        options = dict(self.learn.slurm or {})
        setup = options.pop("setup", [])
        self.folder.mkdir(0o700, exist_ok=True)  # a calculator's options may hold a password
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(
            time=self.learn.seconds and math.ceil(self.learn.seconds / 60),
            array_parallelism=self.learn.workers or len(tasks),
            setup=[setup] if isinstance(setup, str) else setup,
            additional_parameters={key.replace("-", "_"): options[key] for key in options} | {"job_name": self.name},
            use_srun=False,  # the calculator starts the ranks of its code
            stderr_to_stdout=True,
            signal_delay_s=0,
            wckey=None,
        )
        of_user = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            with submitit.helpers.clean_env():  # the loop may be a job itself, whose resources these must not inherit
                os.environ.update(of_user)
                executor.map_array(Task.compute, tasks)
        except RuntimeError as error:
            raise UserError(f"Slurm refused the jobs ({first_line(error)}); check learn.slurm") from error

    def _ended(self, tasks: Sequence[Task]) -> Iterator[Task]:
        # submitit would ask sacct, which not every cluster has. A controller that does not answer is asked again.
        began, answered, left = time.monotonic(), time.monotonic(), list(tasks)
        while (queue := self._queue()).returncode or queue.stdout:
            answered = answered if queue.returncode else time.monotonic()
            if time.monotonic() - answered > LONGEST_SILENCE:
                raise TrainingError(f"Slurm does not answer ({queue.stderr.strip()}); the same command carries on")
            with stop_request().at_once():
                time.sleep(min(1 + (time.monotonic() - began) / 20, LONGEST_POLL))
            for task in [task for task in left if task.result.exists()]:
                left = [other for other in left if other is not task]
                yield task
        yield from left

    def _queue(self) -> "subprocess.CompletedProcess[str]":
        command = ["squeue", "--all", "--noheader", "--format=%i", f"--name={self.name}"]
        return subprocess.run(command, capture_output=True, text=True)
