"""NEP through `torchnep.train_nep`, with a `Job` watching each step. Settings are the keywords of nep.in."""

import contextlib
from pathlib import Path
from typing import Any

import ase.io
from nep_adapters.ase import NepAseCalculator
from torch.optim import optimizer as optimizers
from torchnep import train_nep
from torchnep.model import NEPModel

from benchmarks.peers.job import Job, OutOfTime


def main() -> None:
    job, saved, save = Job(), [], NEPModel.save_nep_txt

    def watched_save(model: NEPModel, path: str, *neighbor_limits: Any) -> None:
        """torchnep saves after its first epoch, which is how we get hold of its model."""
        saved[:] = [model, neighbor_limits]

    def calculator() -> NepAseCalculator:
        save(saved[0], "nep.txt", *saved[1])
        return NepAseCalculator("nep.txt")

    NEPModel.save_nep_txt = watched_save
    optimizers.register_optimizer_step_pre_hook(lambda optimizer, *_: job.before_step(optimizer))
    optimizers.register_optimizer_step_post_hook(lambda *_: job.after_step(saved[0].parameters() if saved else ()))
    elements = sorted({symbol for atoms in ase.io.iread(job.data / "train.xyz") for symbol in atoms.symbols})
    keywords = {"type": f"{len(elements)} {' '.join(elements)}", "epoch": 10**6} | job.settings
    Path("nep.in").write_text("".join(f"{key} {value}\n" for key, value in keywords.items()))
    with contextlib.suppress(OutOfTime):
        options = {"device": job.device, "run_seed": 0, "restart": False, "prediction_interval": 0}
        train_nep("nep.in", str(job.data / "train.xyz"), **options)
    if not saved:
        raise SystemExit("The time ran out in NEP's first epoch.")
    job.score(saved[0], calculator)


if __name__ == "__main__":
    main()
