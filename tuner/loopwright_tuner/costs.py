"""What each stage is expected to cost."""

from typing import Final

from loopwright_runtime.target import Target
from loopwright_tuner.structure import Graph, Profile, Region
from loopwright_tuner.tiles import Tile, TileModel

_TILE_CHOICES: Final = 12


class Costs:
    """`cycles` are those of computing each stage once, whole, with its best tile."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.models = {name: TileModel(profile, graph, target) for name, profile in graph.profiles.items()}
        self._tiles = {name: model.ranked(model.profile.extents, _TILE_CHOICES) for name, model in self.models.items()}
        self.cycles = {
            name: model.cycles(self._tiles[name][0], model.profile.extents) for name, model in self.models.items()
        }
        self.total = sum(self.cycles.values())

    def weight(self, profile: Profile) -> float:
        """How much the stage's knobs matter."""
        return 0.03 + self.cycles[profile.stage.name] / self.total

    def tiles(self, profile: Profile, region: Region) -> list[Tile]:
        """The best first."""
        name, lengths = profile.stage.name, profile.lengths_of(region)
        is_whole = all(length == profile.extents[axis] for axis, length in lengths.items())
        return self._tiles[name] if is_whole else self.models[name].ranked(lengths, _TILE_CHOICES)

    def cycles_over(self, profile: Profile, region: Region) -> float:
        name = profile.stage.name
        return min(self.models[name].cycles(tile, profile.lengths_of(region)) for tile in self._tiles[name])
