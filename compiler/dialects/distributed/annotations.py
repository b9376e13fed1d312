"""Parses XLA's and Shardy's sharding annotations into typed values. No other module reads their text."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from passlens.compiler.ir import Module, Op
from passlens.compiler.ir.types import iter_leaves

from .tiling import Mesh, Tiling, parse_device_order

_ELEMENT = re.compile(r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}")
_TILED = re.compile(r"\{devices=\[([\d,]+)\](?:<=)?([^ }]+)(?: last_tile_(?:(dim_replicate)|dims=\{([^}]*)\}))?")
_MESH_DIMENSIONS = re.compile(r", \[(\{[^\]]*)\]")
_WHOLE = re.compile(r"\{(?:mesh.*, )?(replicated|manual|\[\])")
_SHARDY = re.compile(r"<(@[\w.$\-]+|mesh<[^>]*>), *\[([^\]]*)\]([^>]*)>")


@dataclass(frozen=True)
class Sharding:
    """How one array of an unpartitioned module is distributed over the devices."""

    kind: Literal["replicated", "tiled", "manual", "partial", "unsupported"]
    """A `manual` array is already local. A `partial` one is the sum of the devices' arrays."""
    text: str
    tiling: Tiling | None = None
    """Set if it is `tiled`."""

    def get_tiling(self, rank: int, device_count: int) -> Tiling:
        """Return the tiling of an array of `rank` dimensions on `device_count` devices, or raise ValueError."""
        if self.kind in ("replicated", "manual"):
            return Tiling.create_replicated(rank, device_count)
        if self.tiling is None or (len(self.tiling.tile_counts), len(self.tiling.tiles)) != (rank, device_count):
            raise ValueError(
                f"the sharding {self.text[:200]} does not tile {rank} dimensions on {device_count} devices"
            )
        return self.tiling

    def __str__(self) -> str:
        if self.tiling is None or self.tiling.is_replicated:
            return {"tiled": "replicated", "unsupported": self.text}.get(self.kind, self.kind)
        device_count, replica_count = self.tiling.holders.size, self.tiling.holders.shape[1]
        blocks = f"{' x '.join(map(str, self.tiling.tile_counts))} blocks on {device_count} devices"
        return f"{blocks}, each on {replica_count}" if replica_count > 1 else blocks


REPLICATED = Sharding("replicated", "{replicated}")


def _parse_tiling(text: str) -> Tiling | None:
    if match := _TILED.match(text):
        counts = [int(count) for count in match[1].split(",")]
        rank = len(counts) - (1 if match[3] else len(match[4].split(",")) if match[4] else 0)
        positions = np.argsort(parse_device_order(match[2]).reshape(math.prod(counts)))
        return Tiling(tuple(counts[:rank]), tuple((positions // math.prod(counts[rank:])).tolist()))
    match = _MESH_DIMENSIONS.search(text) if text.startswith("{mesh") else None
    return Tiling.from_mesh(Mesh.from_text(text), match[1]) if match else None


@lru_cache(maxsize=4096)
def parse_sharding(text: str) -> Sharding:
    """Return the XLA sharding `text` of one array. One that is malformed or on a single device is `unsupported`."""
    if "unreduced" in text:
        return Sharding("partial", text)
    if text.startswith("{mesh[], ") and "manual" not in text:  # An empty mesh has no axis to shard along.
        return Sharding("replicated", text)
    try:
        if (tiling := _parse_tiling(text)) and tiling.holders.size:
            return Sharding("tiled", text, tiling)
    except (ValueError, LookupError, OverflowError):
        return Sharding("unsupported", text)
    match = _WHOLE.match(text)
    return Sharding("unsupported" if match is None else "manual" if match[1] == "manual" else "replicated", text)


def parse_manual_positions(sharding: Sharding) -> tuple[int, ...] | None:
    """Return each device's position on the manual axes of the tiled `sharding`, or None if it has no such axes."""
    if sharding.tiling is None:
        return None
    if (match := _TILED.match(sharding.text)) and "manual" in (kinds := (match[4] or "").replace(" ", "").split(",")):
        counts = [int(count) for count in match[1].split(",")]
        coordinates = np.unravel_index(np.argsort(parse_device_order(match[2]).reshape(-1)), counts)
        return tuple(coordinates[kinds.index("manual") - len(kinds)].tolist())
    match = re.search(r"manual=(\{[^}]*\})", sharding.text)
    try:
        return Tiling.from_mesh(Mesh.from_text(sharding.text), match[1]).tiles if match else None
    except (ValueError, LookupError):
        return None


@lru_cache(maxsize=1024)
def _parse_tuple_sharding(text: str) -> tuple[Sharding, ...]:
    return tuple(map(parse_sharding, _ELEMENT.findall(text[1:-1]) if text.startswith("{{") else [text]))


def get_shardings(op: Op) -> Sequence[Sharding | None]:
    """Return the sharding of each array in the result of `op`, or None for each if it has no annotation."""
    extra, count = dict(op.extra), len([*iter_leaves(op.type)])
    text = (extra.get("sharding") or extra.get("mhlo.sharding", "")).strip('"')
    shardings: Sequence[Sharding | None] = (text and _parse_tuple_sharding(text)) or [None]
    return shardings if len(shardings) == count else [shardings[0]] * count


def _join_attributes(attributes: Sequence[tuple[str, str]]) -> str:
    """HLO keeps Shardy's attributes as escaped strings among the frontend attributes."""
    return " ".join(text for _, text in attributes).replace("\\22", '"').replace("\\", "")


def _find_mesh(module: Module, reference: str) -> Mesh:
    """Return the mesh named `reference`, which MLIR declares as an operation and HLO in the module header."""
    name = re.escape(reference[1:])
    for op in module.declarations:
        if match := re.search(rf"@{name}\s*=\s*(<.*)", "".join(map(str, op.attrs.get("template", ())))):
            return Mesh.from_text("mesh" + match[1])
        if dict(op.extra).get("sym_name") == f'"{reference[1:]}"':
            return Mesh.from_text(dict(op.extra).get("mesh", ""))
    match = re.search(rf"(?<![\w.]){name} = (#sdy.mesh<[^>]*>)", _join_attributes(module.extra))
    return Mesh.from_text(match[1] if match else "")


def parse_shardy_tilings(module: Module, shardings: str, manual_axes: str) -> list[Tiling]:
    """Return the tiling along `manual_axes` of each of `shardings`, whose meshes `module` declares."""
    manual, tilings = re.findall(r'"([^"]*)"', manual_axes), []
    for reference, dimensions, rest in _SHARDY.findall(shardings):
        if "unreduced" in rest:
            raise ValueError("an unreduced sharding has no tiling")
        mesh = _find_mesh(module, reference) if reference.startswith("@") else Mesh.from_text(reference)
        tilings.append(Tiling.from_mesh(mesh, dimensions, manual))
    return tilings


def get_manual_tilings(module: Module, op: Op) -> list[Tiling] | None:
    """Return the tilings in Shardy's attributes of the `shard_map` boundary `op` of `module`, if it has any."""
    text = _join_attributes(op.extra)
    manual_axes = "".join(re.findall(r"manual_axes(\{[^}]*\})", text))
    return parse_shardy_tilings(module, text, manual_axes) if "_shardings" in text else None
