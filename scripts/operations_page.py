"""Writes the tables of docs/operations.md from the operations' definitions."""

from collections.abc import Iterable
from pathlib import Path

from passlens.compiler.asm.backend_config import TARGETS as LIBRARY_TARGETS
from passlens.compiler.ops import DEFINITIONS, REGISTRY
from passlens.compiler.ops.definition import HLO_ONLY

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"
MARK = "<!-- scripts/operations_page.py writes the rest. -->\n"


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def render_page() -> str:
    """Return the text of PAGE with the tables after MARK regenerated."""
    shared, families = [], dict[str, list[str]]()
    for kind, definition in sorted(DEFINITIONS.items()):
        dialect, _, name = definition.mlir.partition(".")
        if definition.evaluate is None or dialect == "passlens" or kind in LIBRARY_TARGETS:
            continue
        if "." not in kind and not definition.mlir.startswith(HLO_ONLY):
            shared.append(f"| `{kind}` | `{definition.mlir}` |")
        else:
            families.setdefault("HLO only" if "." not in kind else f"`{dialect}`", []).append(name)
    lines = [
        "\n## Operations that HLO and MLIR share\n\n| HLO | MLIR |\n|---|---|",
        *shared,
        "\n## Other operations\n\n| Dialect | Operations |\n|---|---|",
        *(f"| {family} | {_format_names(names)} |" for family, names in sorted(families.items())),
        f"\n## Custom calls\n\n{_format_names([*REGISTRY.custom_calls, *LIBRARY_TARGETS.values()])}.\n",
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page())
