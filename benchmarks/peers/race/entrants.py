"""Who races, and how each is trained."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.environments import python_of, variables
from benchmarks.peers.race.settings import nep_settings, symmetrix_settings

KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0"}  # as mlip does for itself


@dataclass(frozen=True)
class Entrant:
    label: str
    environment: str
    model: str  # the file that its training leaves


ENTRANTS = {
    "nep": Entrant("NEP", "nep", "nep.txt"),
    "symmetrix": Entrant("MACE by Symmetrix", "symmetrix", "symmetrix.json"),
    "mlip-md": Entrant("mlip, md", "mlip", "model.safetensors"),
    "mlip-default": Entrant("mlip, default", "mlip", "model.safetensors"),
}


def one_thread() -> dict[str, str]:
    return variables(threads=1) | {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | KEEP_FREED_MEMORY


@dataclass(frozen=True)
class Training:
    datadir: Path
    folder: Path  # holds the environments, and a folder of runs for each data set
    seconds: float
    batch_size: int
    elements: int

    @property
    def runs(self) -> Path:
        return self.folder / self.datadir.name

    def model_of(self, name: str) -> Path:
        """Trains on first use."""
        run, entrant = self.runs / name, ENTRANTS[name]
        if not (run / entrant.model).exists():
            print(f"Training {name} on {self.datadir.name}", flush=True)
            run.mkdir(parents=True, exist_ok=True)
            command = self._mlip(name) if entrant.environment == "mlip" else self._peer(name)
            directory = self.runs if entrant.environment == "mlip" else run
            with open(self.runs / f"{name}-training.log", "w") as log:
                if subprocess.run(command, cwd=directory, env=one_thread(), stdout=log, stderr=log).returncode:
                    raise SystemExit(f"{name} failed; see {log.name}")
        return run / entrant.model

    def _mlip(self, name: str) -> list[str]:
        timed = ["experiment=md", f"trainer.max_time={self.seconds:g}", "trainer.max_epochs=null"]
        settings = [*(timed if name == "mlip-md" else ["trainer.max_epochs=20"]), "trainer.device=cpu"]
        command = [sys.executable, "-m", "mlip", "train", "--datadir", str(self.datadir)]
        return [*command, *settings, "data.group_by=null", f"run_dir={self.runs / name}"]

    def _peer(self, name: str) -> list[str]:
        python = python_of(name, self.folder)  # installing is off the clock
        settings = {"nep": nep_settings, "symmetrix": symmetrix_settings}[name]
        job = {"data": str(self.runs / "data"), "device": "cpu", "settings": settings(self.batch_size, self.elements)}
        job |= {"test": False, "seconds": self.seconds, "started": time.time()}
        return [python, "-m", f"benchmarks.peers.train_{name}", json.dumps(job)]
