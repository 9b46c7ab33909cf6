"""The peers' settings in the race. NEP's were chosen by short trials, judged on validation frames."""

from typing import Any

from benchmarks.peers.settings import peer_settings


def nep_settings(batch_size: int, elements: int) -> dict[str, Any]:
    """Keywords of nep.in. The cutoffs, radial then angular, are silicon's for one element and water's for several."""
    descriptor = {
        "cutoff": "5 5" if elements == 1 else "4.5 3.5",
        "n_max": "6 6",
        "basis_size": "8 8",
        "l_max": "4 2 0",
    }
    return descriptor | {"neuron": 30, "anneal": True, "batch": batch_size, "lr": 0.01}


def symmetrix_settings(batch_size: int, elements: int) -> dict[str, Any]:
    return peer_settings(batch_size, elements)["mace-tuned"] | {"max_ell": 3}  # the only one that Symmetrix runs
