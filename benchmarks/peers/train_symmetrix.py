"""MACE's training, and then its model in Symmetrix's format, which runs without torch."""

import json
from pathlib import Path

from benchmarks.peers import train_mace


def export() -> None:
    from symmetrix.extract_mace_data import extract_mace_data  # off the training's clock

    Path("symmetrix.json").write_text(json.dumps(extract_mace_data("mace.model")))


if __name__ == "__main__":
    train_mace.main()
    export()
