"""Scores instruction matching against the lineage that our own passes record.

    python -m benchmarks.matching [MODULE...] [--passes optimize,lower] [--no-locations]

Each snapshot's instructions get random names, and the matcher sees only the two modules. A link joins an earlier
instruction to a later one that it is, that is a copy of it, or that took over its value.
"""

import argparse
import time
from collections import Counter, defaultdict
from pathlib import Path

from passlens.compiler.asm import parse_module
from passlens.compiler.asm.source_decoding import decode_source
from passlens.compiler.passes.pass_manager import parse_passes, run_passes
from tests.compiler.importers.links import get_recorded_links, infer_links


def load_module_texts(paths: list[Path]) -> list[str]:
    if paths:
        return [decode_source(path.read_bytes(), str(path)) for path in paths]
    from tests.programs import PROGRAMS, lower_example

    return [lower_example(name).stablehlo for name in PROGRAMS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", type=Path, help="by default, the programs of tests/programs")
    parser.add_argument("--passes", default="optimize,lower")
    parser.add_argument("--no-locations", action="store_true", help="hide the source locations too")
    options, start = parser.parse_args(), time.process_time()
    passes, counts = parse_passes(options.passes), defaultdict[str, Counter[str]](Counter)
    for before in map(parse_module, load_module_texts(options.modules)):
        for scheduled, outcome in zip(passes, run_passes(before, passes, 90)):
            if outcome.module is not before:
                recorded = get_recorded_links(before, outcome.module, outcome.lineage)
                inferred = infer_links(before, outcome.module, not options.no_locations)
                moved = [{link for link in links if link[0] != link[1]} for links in (recorded, inferred)]
                rows = {
                    scheduled.definition.name: (recorded, inferred),
                    "all": (recorded, inferred),
                    "all but survivors": moved,
                }
                for row, (expected, actual) in rows.items():
                    counts[row].update(true=len(expected), found=len(actual), right=len(expected & actual))
            before = outcome.module
    print(f"{'':32}{'links':>9}{'precision':>11}{'recall':>9}")
    for row, count in sorted(counts.items(), key=lambda item: item[0].split()[0] == "all"):
        precision, recall = (count["right"] / max(count[key], 1) for key in ("found", "true"))
        print(f"{row:32}{count['true']:>9,}{precision:>11.2%}{recall:>9.2%}")
    print(f"{time.process_time() - start:.1f} s of CPU time")


if __name__ == "__main__":
    main()
