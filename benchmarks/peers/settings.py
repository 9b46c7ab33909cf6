"""The peers' settings. docs/performance.md says how the tuned ones were chosen."""

from typing import Any

CUTOFF = 5.0


# For data with dozens of elements. MACE gets the options that were made for MACE-MP-0b2 and later models.
_ON_MIXED_DATA: dict[str, dict[str, Any]] = {
    "mace-tuned": {"num_channels": 32, "max_L": 0, "lr": 0.04, "forces_weight": 100, "use_agnostic_product": "True"}
    | {"pair_repulsion": True, "distance_transform": "Agnesi"}
    | {"interaction_first": "RealAgnosticDensityInteractionBlock"}
    | {"interaction": "RealAgnosticDensityResidualInteractionBlock"},
    "nequip-tuned": {"num_layers": 2, "l_max": 1, "num_features": [32, 16], "forces_weight": 10},
}


def peer_settings(batch_size: int, elements: int = 1) -> dict[str, dict[str, Any]]:
    """`batch_size` is mlip's. "Documented" is the example in MACE's README, and NequIP's tutorial on a CPU."""
    tuned = {"r_max": CUTOFF, "anneal": True, "batch_size": batch_size}
    settings: dict[str, dict[str, Any]] = {
        "mace-tuned": tuned
        | {"num_channels": 16, "max_L": 1, "max_ell": 2, "default_dtype": "float32", "lr": 0.015}
        | {"loss": "l1l2energyforces", "forces_weight": 1, "eval_interval": 10**6, "max_num_epochs": 10**6},
        "nequip-tuned": tuned
        | {"num_layers": 3, "l_max": 2, "parity": False, "num_features": [32, 16, 8], "radial_mlp_width": 32}
        | {"loss": "MeanAbsoluteError", "muon": True, "lr": 0.02, "ema_decay": 0.99},
        "mace-documented": {"r_max": CUTOFF, "hidden_irreps": "128x0e + 128x1o", "batch_size": 10, "amsgrad": True},
        "nequip-documented": {"r_max": CUTOFF, "batch_size": 5, "radial_mlp_depth": 2, "radial_mlp_width": 64}
        | {"loss": "MeanSquaredError", "lr": 0.01, "ema_decay": 0.999},
    }
    changes = _ON_MIXED_DATA if elements > 10 else {}
    return {name: own | changes.get(name, {}) for name, own in settings.items()}
