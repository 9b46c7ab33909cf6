"""How many mistakes of unit, sign and order are caught: python -m benchmarks.spoilt_labels COUNT FOLDER...

Each trial takes some frames of a sound set and spoils all of them, one file or one config_type in one way. A set that
is not refused is trained on briefly, and its verdict counts.
"""

import argparse
import json
import logging
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

import mlip
from mlip.config.schema import ModelConfig, build_section
from mlip.core.findings import Level
from mlip.data.dataset import Dataset
from mlip.preparation.prepare import prepare
from tests.audit.spoiling import MISTAKES, as_settings, differences
from tests.data.samples import write

FRAMES, ATOMS = (60, 300), 10_000  # of a trial
Sets = dict[str, list[Atoms]]


def surveyed(sets: Sets, overrides: tuple[str, ...] = ()) -> Dataset:
    config = build_section("data", {f"data.{key}": value for key, value in as_settings(overrides).items()})
    return prepare(config, ModelConfig.cutoff, sets)


def trial(frames: list[Atoms], random: np.random.Generator, trains: bool) -> tuple[str, str, str]:
    """Return the mistake, its extent and the outcome."""
    count = min(random.integers(*FRAMES), len(frames), int(ATOMS // np.mean([len(atoms) for atoms in frames])))
    chosen = [frames[index] for index in np.sort(random.choice(len(frames), count, replace=False))]
    in_second = random.random(count) < random.uniform(0.15, 0.6)
    clean = {name: [one for one, side in zip(chosen, in_second, strict=True) if side == (name == "b")] for name in "ab"}

    has_stress, kinds = "stress" in chosen[0].calc.results, sorted({str(one.info.get("config_type")) for one in chosen})
    name = str(random.choice([name for name, one in MISTAKES.items() if has_stress or not one.needs_stress]))
    extent = random.choice(["all", "file", "config_type"][: 2 + (len(kinds) > 1)])
    kind = random.choice(kinds)

    def saved(file: str, atoms: Atoms) -> Atoms:
        is_spoilt = {"all": True, "file": file == "b", "config_type": str(atoms.info.get("config_type")) == kind}
        return MISTAKES[name].made_in(atoms) if is_spoilt[extent] else atoms

    spoilt = {file: [saved(file, atoms) for atoms in part] for file, part in clean.items()}
    return name, f"{extent}={kind}" if extent == "config_type" else extent, outcome(spoilt, clean, trains)


def outcome(spoilt: Sets, clean: Sets, trains: bool) -> str:
    sound = surveyed(clean)
    if alarms := [one for one in sound.findings if one.level > Level.NOTE and one.name != "outliers"]:
        return f"a false alarm on the sound set\t{alarms[0]}"
    if failure := next((one for one in surveyed(spoilt).findings if one.level == Level.FAIL), None):
        is_exact = not differences(surveyed(spoilt, failure.mend).frames, sound.frames)
        return "refused, and mended by its overrides" if is_exact else f"refused, with other overrides\t{failure.mend}"
    if not trains:
        return "not refused"
    with tempfile.TemporaryDirectory() as folder:
        for name, frames in spoilt.items():
            write(Path(folder, "data", f"{name}.xyz"), frames)
        mlip.train(
            Path(folder, "data"),
            f"data.cache_dir={folder}/cache",
            "experiment=md",
            "trainer.max_epochs=8",
            "trainer.compile=false",
            f"run_dir={folder}/run",
        )
        return f"trained, with the verdict {json.loads(Path(folder, 'run/verdict.json').read_text())['level']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of the trials to run")
    parser.add_argument("--no-training", action="store_true")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    sets = [(folder.name, ase.io.read(next(folder.rglob("train*")), ":")) for folder in options.folders]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for index in options.only or range(options.count):
        folder, frames = sets[index % len(sets)]
        mistake, extent, result = trial(frames, np.random.default_rng([options.seed, index]), not options.no_training)
        counts[result.partition("\t")[0]][mistake] += 1
        print(index, folder, mistake, extent, result, sep="\t", flush=True)
    for result, by_mistake in sorted(counts.items()):
        print(f"{by_mistake.total()} {result}: {dict(by_mistake)}")


if __name__ == "__main__":
    main()
