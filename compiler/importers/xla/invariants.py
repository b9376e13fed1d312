"""Which invariants of XLA's back ends must hold in each file of a dump, because no later pass establishes them."""

from collections.abc import Callable, Sequence

from passlens.compiler.trace.snapshot import Invariant

from .file_names import DumpFile

_COPY_INSERTION = "copy-insertion"


def _find_last_index(files: Sequence[DumpFile], predicate: Callable[[DumpFile], bool]) -> int | None:
    return next((index for index in reversed(range(len(files))) if predicate(files[index])), None)


class PipelineStages:
    """The positions of layout assignment and copy insertion in the files of one module."""

    def __init__(self, files: Sequence[DumpFile]) -> None:
        self._is_cpu = ".cpu_after_optimizations" in files[-1].path
        phase = _find_last_index(files, lambda file: file.after == "adding_copies_to_resolve_interference")
        special = _find_last_index(files, lambda file: file.after == "adding_special-case_copies")
        end = _find_last_index(files, lambda file: file.after == _COPY_INSERTION)
        self._starts: dict[Invariant, int | None] = {
            "layout": _find_last_index(files, lambda file: file.after == "layout-assignment"),
            "interference": end if phase is None else phase,
            "special-case": end if special is None else special,
        }
        if self._starts["layout"] is None:
            self._starts["layout"] = self._starts["interference"]

    def get_invariants(self, index: int, is_scheduled: bool) -> frozenset[Invariant]:
        """Return the invariants of file `index`. One whose pass is not in the dump holds once `is_scheduled`."""
        held = [name for name, start in self._starts.items() if (is_scheduled if start is None else index >= start)]
        # Only XLA:GPU computes the offsets of dynamic slices from the induction variable's annotations.
        loop_invariants: list[Invariant] = ["trip-count"] if self._is_cpu else ["trip-count", "induction"]
        return frozenset([*held, *loop_invariants])
