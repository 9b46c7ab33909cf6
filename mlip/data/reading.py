"""Find the data files, and check that their cache holds what the settings name."""

from collections.abc import Collection

from mlip.config.schema import OFF, DataConfig
from mlip.core.errors import UserError
from mlip.core.quantities import FORMS
from mlip.core.text import first_few
from mlip.data.cache.store import Store
from mlip.data.frames import Frames
from mlip.data.sampling.heads import with_head_names
from mlip.readers.conventions import DEFAULTS, is_in_scope
from mlip.readers.discovery.files import find_sources
from mlip.readers.discovery.recognition import PassedOver
from mlip.readers.sources import Source, Structures, sources_in_memory
from mlip.system.installation import cache_root


def found_sources(
    config: DataConfig, structures: Structures | None, only: Collection[str] = ()
) -> tuple[list[Source], dict[str, PassedOver]]:
    """Return the sources of `structures`, or else of `config.path`, and why each other file was passed over."""
    if structures is not None:
        return sources_in_memory(structures), {}
    return find_sources(config.path, only, digests=cache_root(config.cache_dir) / ".digests")


def usable_frames(store: Store, sources: list[Source], config: DataConfig) -> Frames:
    """Return all frames, with their heads' names. Refuse an empty cache, and a key or scope that no frame has."""
    frames, records = Frames(store), store.records
    if not len(frames):
        if record := next((record for record in records if record["examples"]), None):
            frame, reason = record["examples"][0]
            raise UserError(f"every frame is invalid, such as {record['name']} frame {frame}: {reason}")
        raise UserError(f"no file gives a frame. {records[0]['name']}: {next(iter(records[0]['unused']))}")
    used = keys_used(frames)
    for form, quantity in FORMS.items() if config.keys_must_occur else ():
        key = config.key(form)
        # A stress key is not used on molecules, nor a dipole's on crystals, and that is no mistake.
        may_not_apply = quantity.needs_volume or quantity.needs_isolation
        harmless = may_not_apply and any(key in record["present"] for record in records)
        if key and not used[form] and not harmless and not (quantity.is_optional and key == OFF):
            raise UserError(f"data.{form}_key={key}: no frame has its {form} there. {keys_present(frames)}")
    if config.keys_must_occur:
        _check_scopes(frames, config)
    return with_head_names(frames, sources, config)


def _check_scopes(frames: Frames, config: DataConfig) -> None:
    """Refuse a scope that names no frame, since its setting would be lost in silence."""
    scopes = [(key, scope) for key in DEFAULTS if isinstance(value := getattr(config, key), dict) for scope in value]
    files, kinds = frames.store.names, frames.config_types()[0] if scopes else []
    for key, scope in scopes:
        if not any(is_in_scope(scope, file, kind) for file in files for kind in kinds):
            names = first_few([*files[:10], *filter(None, kinds)], 20)
            raise UserError(f"data.{key}: no file, folder or config_type is named {scope}; there are {names}")


def keys_present(frames: Frames) -> str:
    """Return a sentence that lists the keys in the files, for an error about a missing label."""
    present = sorted({key for record in frames.store.records for key in record["present"]})
    return f"The keys present are {', '.join(key[:60] for key in present[:60]) or 'none'}"


def keys_used(frames: Frames) -> dict[str, list[str]]:
    """Return the keys and units that the files used, by label or kind of unit, the commonest first."""
    pairs = [entry.split("=", 1) for entry, _ in frames.store.total("used").most_common()]
    return {name: [key for label, key in pairs if label == name] for name in (*FORMS, "energy_unit", "length_unit")}
