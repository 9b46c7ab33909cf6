"""NequIP through its own `nequip-train`, with a `Job` as a Lightning callback."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import ase.io
import lightning
import yaml
from hydra.utils import instantiate
from nequip.integrations.ase import NequIPCalculator
from nequip.scripts import train

from benchmarks.peers.job import Job, OutOfTime

job = Job()
modules: list[Any] = []


class Watch(lightning.Callback):
    def on_train_batch_start(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        modules[:] = [module]
        job.before_step(trainer.optimizers[0])

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        job.after_step(module.ema.ema_weights)


def make(target: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": target, **arguments}


def training_module(settings: dict[str, Any], elements: list[str]) -> dict[str, Any]:
    """Takes its keys out of `settings`; the rest go to the model."""
    rate, error = {"lr": settings.pop("lr")}, make(f"nequip.train.{settings.pop('loss')}")
    optimizer = make("torch.optim.Adam", **rate)
    if settings.pop("muon", False):
        groups = make("nequip.model.MuonParamGroups", muon=rate, adam=rate)
        optimizer = make("nequip.train.MuonWithAuxAdam", param_groups=groups)
    fields = {"energy": make("nequip.data.PerAtomModifier", field="total_energy"), "forces": "forces"}
    weights = {"energy": 1.0, "forces": settings.pop("forces_weight", 1.0)}
    terms = [{"name": name, "field": field, "coeff": weights[name], "metric": error} for name, field in fields.items()]
    repulsion = make("nequip.nn.pair_potential.ZBL", units="metal", chemical_species=elements)
    plateau = make("torch.optim.lr_scheduler.ReduceLROnPlateau", factor=0.6, patience=5, threshold=0.2, min_lr=1e-6)
    return make(
        "nequip.train.EMALightningModule",
        ema_decay=settings.pop("ema_decay"),
        loss=make("nequip.train.MetricsManager", metrics=terms),
        val_metrics=make("nequip.train.EnergyForceMetrics", coeffs={"total_energy_mae": 1.0, "forces_mae": 1.0}),
        optimizer=optimizer,
        lr_scheduler=None if job.anneal else {"scheduler": plateau, "monitor": "val0_epoch/weighted_sum"},
        model=make(
            "nequip.model.NequIPGNNModel",
            seed=0,
            model_dtype="float32",
            type_names=elements,
            avg_num_neighbors="${training_data_stats:num_neighbors_mean}",
            per_type_energy_scales="${training_data_stats:per_type_forces_rms}",
            per_type_energy_shifts="${training_data_stats:per_atom_energy_mean}",
            pair_potential=repulsion if settings.pop("zbl", True) else None,
            **settings,
        ),
    )


def main() -> None:
    settings = dict(job.settings)
    elements = sorted({symbol for atoms in ase.io.iread(job.data / "train.xyz") for symbol in atoms.symbols})
    transforms = [
        make("nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", model_type_names=elements),
        make("nequip.data.transforms.NeighborListTransform", r_max=settings["r_max"]),
    ]
    data = make(
        "nequip.data.datamodule.ASEDataModule",
        seed=0,
        train_file_path=str(job.data / "train.xyz"),
        val_file_path=str(job.data / "valid.xyz"),
        transforms=transforms,
        train_dataloader=make("torch.utils.data.DataLoader", batch_size=settings.pop("batch_size"), shuffle=True),
        val_dataloader=make("torch.utils.data.DataLoader", batch_size=10),
        stats_manager=make(
            "nequip.data.CommonDataStatisticsManager", type_names=elements, dataloader_kwargs={"batch_size": 10}
        ),
    )
    trainer = make(
        "lightning.Trainer",
        accelerator=job.device,
        devices=1,
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        check_val_every_n_epoch=10**6 if job.anneal else 1,
        callbacks=[make("__main__.Watch")],
    )
    config = {"run": ["train"], "data": data, "trainer": trainer}
    Path("config.yaml").write_text(yaml.safe_dump(config | {"training_module": training_module(settings, elements)}))
    sys.argv[1:] = ["--config-path", str(Path.cwd())]
    with contextlib.suppress(OutOfTime):
        train.main()
    (model,) = modules[0].model.eval().values()
    job.score(model, lambda: NequIPCalculator(model, job.device, transforms=list(map(instantiate, transforms))))


if __name__ == "__main__":
    main()
