"""Meshes of devices, and tilings of arrays over them. Unsupported syntax raises ValueError."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from passlens.compiler.ir import Shape

IntArray = NDArray[np.int64]
MAX_DEVICES = 1 << 20
_IOTA = re.compile(r"\[([\d,]+)\](?:T\(([\d,]+)\))?")
_MESH = re.compile(r"mesh<?\[([^\]]*)\](?:, *device_ids=(?:\(((?:[^()]|\([^()]*\))*)\)|\[([^\]]*)\]))?>?")
_AXIS_SIZE = re.compile(r"""["']?([^"',= ]+)["']? *= *(\d{1,7})""")
_AXIS = re.compile(r"""["']?([^"',?: ]+)["']?(?::\((\d{1,7})\)(\d{1,7}))?""")


def _parse_integers(text: str) -> list[int]:
    return [int(word) for word in text.split(",") if word.strip()]


def _count_devices(sizes: Sequence[int]) -> int:
    if not 0 < math.prod(sizes) <= MAX_DEVICES:
        raise ValueError(f"expected 1 to {MAX_DEVICES:,} devices, not the mesh sizes {list(sizes)}")
    return math.prod(sizes)


def parse_device_order(text: str) -> IntArray:
    """Return the device ids in `text`: an explicit list, or an iota such as `[4,2]T(1,0)`."""
    match = _IOTA.fullmatch(text)
    if match is None:
        return np.array(_parse_integers(text), np.int64)
    shape = _parse_integers(match[1])
    permutation = _parse_integers(match[2] or "") or range(len(shape))
    return np.arange(_count_devices(shape)).reshape(shape).transpose(permutation).ravel()


class Mesh(NamedTuple):
    sizes: dict[str, int]
    devices: IntArray
    """In row-major order."""

    @classmethod
    def from_text(cls, text: str) -> "Mesh":
        """Parse the first mesh in `text`."""
        match = _MESH.search(text)
        if match is None:
            raise ValueError(f"expected a mesh in {text[:200]!r}")
        sizes = {name: int(size) for name, size in _AXIS_SIZE.findall(match[1])}
        count = _count_devices(list(sizes.values()))
        return cls(sizes, parse_device_order(match[2] or match[3] or f"[{count}]").reshape(count))

    def compute_coordinates(
        self, axes: str, axis_filter: Container[str] | None = None
    ) -> tuple[int, IntArray, IntArray]:
        """Return the combined size of `axes`, each device's coordinate on them, and the index with coordinate 0.

        Axes that are not in `axis_filter`, if it is given, are skipped.
        """
        count, indices = 1, np.arange(len(self.devices))
        position, origin = np.zeros_like(indices), indices
        for name, pre_size, sub_size in _AXIS.findall(axes):
            if axis_filter is None or name in axis_filter:
                names = list(self.sizes)
                number = int(name) if name.isdecimal() and name not in names else names.index(name)
                size = int(sub_size or self.sizes[names[number]])
                step = math.prod(list(self.sizes.values())[number:]) // (int(pre_size or 1) * size or -1)
                if step <= 0:
                    raise ValueError(f"the axis {name} has no sub-axis ({pre_size}){sub_size}")
                digit = indices // step % size
                count, position, origin = count * size, position * size + digit, origin - digit * step
        return count, position, origin

    def compute_groups(self, axes: str) -> IntArray:
        """Return a matrix in which each row holds the devices that differ only along `axes`."""
        count, position, origin = self.compute_coordinates(axes)
        return self.devices[np.lexsort((position, origin))].reshape(-1, count)


@dataclass(frozen=True)
class Tiling:
    """A partition of an array into equal blocks, and their assignment to devices."""

    tile_counts: Shape
    tiles: tuple[int, ...]
    """For each device, the row-major index of its block."""

    @classmethod
    def create_replicated(cls, rank: int, device_count: int) -> "Tiling":
        """Return the tiling in which each of `device_count` devices holds the entire array of `rank` dimensions."""
        return cls((1,) * rank, (0,) * device_count)

    @classmethod
    def from_mesh(cls, mesh: Mesh, dimensions: str, axis_filter: Container[str] | None = None) -> "Tiling":
        """Return the tiling over `mesh` given by the axes of each dimension in `dimensions`, such as `{"x"}, {}`."""
        counts, tiles = [], np.zeros_like(mesh.devices)
        for axes in re.findall(r"\{([^}]*)\}", dimensions):
            count, position, _ = mesh.compute_coordinates(axes, axis_filter)
            counts.append(count)
            tiles = tiles * count + position
        return cls(tuple(counts), tuple(tiles[np.argsort(mesh.devices)].tolist()))

    @property
    def is_replicated(self) -> bool:
        return math.prod(self.tile_counts) == 1

    @property
    def has_replicas(self) -> bool:
        """Whether several devices hold each block."""
        return math.prod(self.tile_counts) < len(self.tiles)

    @cached_property
    def coordinates(self) -> tuple[IntArray, ...]:
        """For each dimension, the position of each device's block in it."""
        return tuple(np.unravel_index(np.array(self.tiles), self.tile_counts)) if self.tile_counts else ()

    @cached_property
    def holders(self) -> IntArray:
        """A matrix in which row i holds the devices that have block i, in ascending order."""
        tiles, count = np.array(self.tiles), math.prod(self.tile_counts)
        holders = np.argsort(tiles, kind="stable").reshape(count, -1)
        if (tiles[holders] != np.arange(count)[:, None]).any():
            raise ValueError(f"the {count} blocks of the tiling are not assigned to equally many devices")
        return holders

    @cached_property
    def replica_ranks(self) -> IntArray:
        """For each device, its column in `holders`."""
        return np.asarray(np.argsort(self.holders.ravel()) % self.holders.shape[1])

    def coarsen_to(self, global_shape: Shape, block: Shape) -> "Tiling":
        """Return the tiling by only the major axes that split `global_shape` into blocks of shape `block`."""
        parts = tuple(-(-n // size) if size else 1 for n, size in zip(global_shape, block, strict=True))
        if any(not expected or actual % expected for actual, expected in zip(self.tile_counts, parts, strict=True)):
            raise ValueError(f"the tile counts {self.tile_counts} are not multiples of {parts}")
        tiles = np.zeros(len(self.tiles), np.int64)
        for position, new, old in zip(self.coordinates, parts, self.tile_counts):
            tiles = tiles * new + position * new // old
        return Tiling(parts, tuple(tiles.tolist()))

    def get_block_slices(self, device: int, block: Shape) -> tuple[slice, ...]:
        """Return the slices of the global array that `device` holds, given the block shape `block`."""
        starts = (int(position[device]) * size for position, size in zip(self.coordinates, block, strict=True))
        return tuple(slice(start, start + size) for start, size in zip(starts, block))

    def get_block_shape(self, global_shape: Shape) -> Shape:
        """Return the shape of a block of an array of `global_shape`. The last blocks of an uneven split are padded."""
        return tuple(-(-size // count) for size, count in zip(global_shape, self.tile_counts, strict=True))

    def get_global_shape(self, block: Shape) -> Shape:
        """Return the shape of the global array whose blocks have the shape `block`."""
        return tuple(size * count for size, count in zip(block, self.tile_counts, strict=True))


@lru_cache(maxsize=1024)
def intern_tiling(tile_counts: Shape, tiles: tuple[int, ...]) -> Tiling:
    """Return the one `Tiling` with `tile_counts` and `tiles`, so that its tables are computed once."""
    return Tiling(tile_counts, tiles)
