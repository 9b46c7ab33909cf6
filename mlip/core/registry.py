"""Find architectures and losses by name: the built-in ones, and those that other packages add by entry point.

Nothing is imported until it is asked for, and files hold these names, never a class's path.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from mlip.core.errors import UserError


@dataclass(frozen=True)
class Registry:
    noun: str
    group: str  # the group of entry points
    base: str  # the class from which all derive
    built_in: Mapping[str, str]

    def names(self) -> list[str]:
        return sorted({*self.built_in, *entry_points(group=self.group).names})

    def __getitem__(self, name: str) -> Any:
        if name in self.built_in:
            return pkgutil.resolve_name(self.built_in[name])
        entry = self._entry(name)
        try:
            found = entry.load()
        except Exception as error:  # whatever another package raises on import
            raise UserError(f"the {self.noun} {name} of {self.package(name)} cannot be loaded ({error!r})") from error
        if not (isinstance(found, type) and issubclass(found, pkgutil.resolve_name(self.base))):
            raise UserError(f"{entry.value} must be a subclass of mlip.plugins.{self.base.partition(':')[2]}")
        return found

    def package(self, name: str) -> str | None:
        """Return the name of the distribution that provides a plugin, or None for a built-in name."""
        distribution = None if name in self.built_in else self._entry(name).dist
        return distribution.name if distribution else None

    def _entry(self, name: str) -> EntryPoint:
        entries = list(entry_points(group=self.group, name=name))
        if not entries:
            raise UserError(f"there is no {self.noun} named {name!r}; allowed: {', '.join(self.names())}")
        if len(targets := {entry.value for entry in entries}) > 1:
            raise UserError(f"the {self.noun} {name} is both {' and '.join(sorted(targets))}; uninstall one")
        return entries[0]


ARCHITECTURES = Registry(
    "architecture",
    "mlip.architectures",
    "mlip.models.spec:Backbone",
    {
        "tesseral": "mlip.models.architectures.tesseral:Tesseral",
        "painn": "mlip.models.architectures.painn:PaiNN",
        "schnet": "mlip.models.architectures.schnet:SchNet",
    },
)
LOSSES = Registry("loss", "mlip.losses", "mlip.training.loss:Loss", {"absolute": "mlip.training.loss:Loss"})
