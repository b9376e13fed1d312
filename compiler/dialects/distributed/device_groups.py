"""Which devices take part in a collective. A device's number is `replica * partitions + partition`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from passlens.compiler.errors import CannotExecute
from passlens.compiler.ir import Op

from .tiling import IntArray

type Grid = tuple[int, int]
"""The replica and partition counts."""
type _Groups = tuple[tuple[int, ...], ...]


class DeviceGroups(NamedTuple):
    """Each array is indexed by device."""

    members: IntArray
    """Each row has the device's group in order, padded with -1."""
    sizes: IntArray
    """0 for a device that is in no group."""
    ranks: IntArray

    def get_group(self, device: int) -> list[int]:
        """Return the devices in the group of `device`."""
        group: list[int] = self.members[device, : self.sizes[device]].tolist()
        return group


def _list_id_tables(grid: Grid, has_channel: bool, uses_global_ids: bool | None) -> IntArray:
    """Return the devices that each id denotes, with the axes (independent instance, id, device)."""
    devices = np.arange(grid[0] * grid[1]).reshape(grid)
    if uses_global_ids:
        return devices.reshape(1, -1, 1)
    if not has_channel:
        return devices.T[:, :, None]
    return devices[:, :, None] if uses_global_ids is None else devices[None]


def _require_addressable(op: Op, ids: Sequence[Sequence[int]], grid: Grid) -> tuple[Grid, bool, bool | None]:
    """Return the arguments of `_list_id_tables` for `op`. Raises `CannotExecute` if `ids` exceed `grid`."""
    has_channel, uses_global_ids = bool(op.attrs["channel"]), op.attrs.get("use_global_device_ids")
    count = grid[0] * grid[1] if uses_global_ids else grid[has_channel and uses_global_ids is None]
    if ids and not all(not group or (min(group) >= 0 and max(group) < count) for group in ids):
        raise CannotExecute(
            f"{op.name} names more processes than the {count} that exist; "
            "give the module's number of replicas and partitions in its header"
        )
    return grid, has_channel, uses_global_ids


@lru_cache(maxsize=256)
def _compute_groups(ids: _Groups, grid: Grid, has_channel: bool, uses_global_ids: bool | None) -> DeviceGroups:
    tables, count = _list_id_tables(grid, has_channel, uses_global_ids), grid[0] * grid[1]
    groups = [table[list(group)].T.ravel() for table in tables for group in ids or [range(len(table))]]
    width = max(map(len, groups))
    result = DeviceGroups(np.full((count, width), -1), np.zeros(count, np.int64), np.zeros(count, np.int64))
    for group in groups:
        result.members[group, : len(group)] = group
        result.sizes[group], result.ranks[group] = len(group), np.arange(len(group))
    return result


def get_device_groups(op: Op, grid: Grid) -> DeviceGroups:
    """Return the groups that the `replica_groups` of `op` form on `grid`."""
    ids = op.attrs["replica_groups"]
    return _compute_groups(ids, *_require_addressable(op, ids, grid))


def get_permute_sources(op: Op, grid: Grid) -> tuple[IntArray, IntArray]:
    """Return each device's source under the `source_target_pairs` of `op`, or -1, and its peers on `grid`."""
    pairs = op.attrs["source_target_pairs"]
    mode = _require_addressable(op, pairs, grid)
    tables, sources = _list_id_tables(*mode)[:, :, 0], np.full(grid[0] * grid[1], -1)
    senders, receivers = np.array(pairs, np.int64).reshape(-1, 2).T
    sources[tables[:, receivers]] = tables[:, senders]
    return sources, _compute_groups((), *mode).members
