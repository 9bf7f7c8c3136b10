"""This node's GPUs as a run of `configure` finds them: the device table, and the names that the node knows them by."""

from collections.abc import Iterable

from swarmhook.node import table
from swarmhook.node.advertised import Advertised
from swarmhook.node.choices import Choices
from swarmhook.node.settings import Settings
from swarmhook.nvidia.gpus import Gpu, Inventory
from swarmhook.nvidia.kinds import earlier_kinds, model_kinds
from swarmhook.runtime import ids

from . import labels


class Hardware:
    def __init__(self, inventory: Inventory, settings: Settings, entries: list[str], engine_labels: list[str]) -> None:
        """`entries` are the generic resources in daemon.json."""
        self.inventory = inventory
        self.table = table.build(inventory, settings, entries)
        self.advertised = {kind: entry for kind, entry in self.table.advertised.items() if not _is_foreign(entry)}
        self._kinds: dict[str, list[str]] = {}
        for kind, entry in self.advertised.items():
            for uuid in ids.gpus_of(entry.units):
                self._kinds.setdefault(uuid, []).append(kind)
        self.models = self._models(settings.choices, engine_labels)

    def kinds_of(self, gpu: Gpu) -> list[str]:
        """Those that it is advertised under now."""
        return self._kinds.get(gpu.uuid, [])

    def hand_made(self, kinds: Iterable[str]) -> list[str]:
        """Those of these kinds that are not the own kind of a model here."""
        models = set(self.models.values())
        return [kind for kind in kinds if kind not in models]

    @property
    def has_unknown_cards(self) -> bool:
        """Whether the driver counts a card that it cannot open, and that it has never described."""
        return not {gpu.index for gpu in self.inventory.gpus}.issuperset(self.inventory.unreadable)

    def _models(self, choices: Choices, engine_labels: list[str]) -> dict[str, str]:
        """Each GPU's model kind, by UUID. Services rely on the name that an earlier release gave it, so that stays."""
        models = model_kinds(self.inventory.usable)
        present_names = set(models.values())
        known_names = {*self.advertised, *choices.kinds, *choices.shares, *labels.model_kinds_in(engine_labels)}
        for uuid, earlier in earlier_kinds(self.inventory.usable).items():
            is_known_by_it = earlier in known_names and models[uuid] not in known_names
            # A new card must not slip in under a name that is now another model's.
            if is_known_by_it and (uuid in self._kinds or earlier not in present_names):
                models[uuid] = earlier
        return models


def _is_foreign(entry: Advertised) -> bool:
    """Whether a kind such as gpu holds only another vendor's cards."""
    return bool(entry.foreign) and not (entry.units or entry.unknown or entry.partitioned)
