"""Give each functional one name, whichever code spells it.

Frames of two names are not pooled, so a spelling that is not listed here gives no name rather than a new one.
"""

import re
from collections.abc import Iterable

_OTHER_SPELLINGS = {
    "LDA": "ca pz pw pade pz-lda pw-lda Local-Density-Approximation SLA-PZ-NOGX-NOGC SLA-PW-NOGX-NOGC",
    "PBE": "pe PBE-PBE Perdew-Burke-Ernzerhof SLA-PW-PBX-PBC SLA-PW-PBE-PBE",
    "PBEsol": "ps PBE-for-solids-2008 SLA-PW-PSX-PSC",
    "revPBE": "re",
    "RPBE": "rp revised-Perdew-Burke-Ernzerhof",
    "PW91": "91 pw91_gga PW91-PW91 Perdew-Wang-1991 SLA-PW-GGX-GGC",
    "AM05": "am",
    "BLYP": "SLA-LYP-B88-BLYP",
    "BP86": "bp",
    "optPBE": "or",
    "optB88": "bo",
    "optB86b": "mk",
    "BEEF": "bf beef-vdw",
    "TPSS": "TPSS-TPSS",
    "SCAN": "SCANfunc",
    "r2SCAN": "r2sca",  # an OUTCAR may have five letters of it
    "PBE0": "PBE1PBE hybrid-PBE0",
    "HSE03": "hybrid-HSE03",
    "HSE06": "hse HSEH1PBE hybrid-HSE06",
    "B3LYP": "b3 B3LYP/G hybrid-B3LYP",
    "HF": "Hartree-Fock",
    "MP2": "RI-MP2",
}
_OF_ONE_SPELLING = (
    "rSCAN revTPSS TPSSh M06 M06-L M06-2X CAM-B3LYP B3PW91 B97-D B97-3c r2SCAN-3c PBEh-3c wB97X wB97X-D wB97X-D3 "
    "wB97X-V wB97M-V wB97M-D3BJ B2PLYP CCSD CCSD(T) DLPNO-CCSD(T)"
)


def _bare(spelling: str) -> str:
    return re.sub(r"[\W_]", "", spelling.lower())


_NAMES = {_bare(spelling): name for name, others in _OTHER_SPELLINGS.items() for spelling in (name, *others.split())}
_NAMES |= {_bare(name): name for name in _OF_ONE_SPELLING.split()}


def functional_info(spelling: str, dispersion: str | None = "") -> dict[str, str]:
    """Return the entry of a frame's info, if there is one. `dispersion` is None for a correction of unknown kind."""
    name = _NAMES.get(_bare(spelling))
    return {"functional": f"{name}-{dispersion}" if dispersion else name} if name and dispersion is not None else {}


def functional_among(keywords: Iterable[str]) -> str:
    """Return the only functional that an input's keywords name, or an empty string."""
    names = {_NAMES.get(_bare(word)) for word in keywords} - {None}
    return str(names.pop()) if len(names) == 1 else ""
