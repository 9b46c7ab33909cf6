"""A run writes down its settings and inputs, so that a resume can be told from another run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlip.config.schema import BUDGET
from mlip.core.errors import UserError
from mlip.core.quantities import LABELS

SOURCE_CHECKSUM = "init_from (checksum)"

# Keys, or whole sections, that a resume may not change. With another loss, the best loss so far would mean nothing.
REFUSE_IF_CHANGED = (
    *("model.", "loss.", "seed", "finetune", "lora_rank", "data.batch_size", "optimizer.name", "optimizer.block_"),
    *("data.train_size", "data.drop_outliers", "data.mask_fixed_atoms", "data.accept"),
    *("data.config_type_weights", "data.head_weights", "data.head_by"),
    *("data.charge_key", "data.spin_key", "data.unpaired_key", "data.dipole_key", "data.charges_key"),
)
# Keys that a resume may change, with a warning. The rest do not bear on the result, or only through the inputs.
WARN_IF_CHANGED = (
    *("optimizer.", *BUDGET, "trainer.warmup", "trainer.ema_decay", "trainer.clip_norm", "trainer.patience"),
    *("trainer.best_margin", "trainer.validate_every", "trainer.precision", "trainer.tf32", "parallel.mixed_precision"),
)


@dataclass(frozen=True)
class Record:
    """Checkpoints store these fields under their names, so one can be added but never renamed."""

    settings: dict[str, Any]  # the whole config, by dotted key
    preset: str | None  # the shipped experiment that the command named
    inputs: dict[str, Any]  # fingerprints of the data and the starting model
    cache_version: int  # says how the data's files were read; 0 if that is not known

    def check_resume(self, new: "Record", labels: Collection[str], folder: Path) -> list[str]:
        """Refuse `new` if it is another run. Return its changes that are allowed, but bear on the result.

        The data has these `labels`, so the loss weights of all others do not count.
        """
        unused = {f"loss.{label.name}" for label in LABELS if label.name not in labels}
        if self.settings["finetune"] != "lora":
            unused.add("lora_rank")
        if self.settings["optimizer.name"] not in ("soap", "shampoo"):
            unused |= {"optimizer.block_size", "optimizer.precondition_every"}
        before, after = self.settings | self.inputs, new.settings | new.inputs
        changed = {
            key: f"{key.removesuffix('.name')}: was {old}, now {after[key]}"
            for key, old in before.items()
            if key not in unused and after.get(key, old) != old
        }
        refused = [text for key, text in changed.items() if key.startswith(REFUSE_IF_CHANGED) or key in self.inputs]
        if refused:
            raise UserError(
                f"{folder} holds a different run:\n  " + "\n  ".join(refused) + "\n"
                "Undo that to resume it, or choose a new run_dir (init_from starts from its model)"
            )
        return [text for key, text in changed.items() if key.startswith(WARN_IF_CHANGED)]
