"""The passes and examples that the UI offers. Each text file in `examples/` is one, described by its header comment."""

import re
from pathlib import Path

from passlens.compiler.api.modules import DEFAULT_PASSES, PASS_NAMES, PIPELINES, find_pass, parse_passes

from .store.runs import NotFound
from .views.schemas import Model

EXAMPLES_DIRECTORY = Path(__file__).parent / "examples"
_TEXT_SUFFIXES = (".hlo", ".mlir", ".txt")
_HEADER_COMMENT = re.compile(r"(?://.*\n)*")
_HEADER_FIELD = re.compile(r"(title|passes|target|file):\s*(.*)", re.IGNORECASE)


class Example(Model):
    name: str
    """The file name."""
    title: str
    description: str
    passes: str = DEFAULT_PASSES
    target: str = ""


def read_example(path: Path) -> Example:
    """Parse the header comment of `path`: `Title:`, `Passes:`, `Target:` and `File:` lines, and a description."""
    text = path.read_text(encoding="utf-8")
    fields, description = {"title": path.stem}, []
    for line in _HEADER_COMMENT.findall(text)[0].splitlines():
        line = line.removeprefix("//").strip()
        if field := _HEADER_FIELD.match(line):
            fields[field[1].lower()] = field[2]
        elif line:
            description.append(line.removeprefix("Description:").strip())
    return Example(name=fields.pop("file", path.name), description=" ".join(description), **fields)


def list_examples() -> list[Example]:
    """Return the bundled examples, ordered by file name."""
    return [read_example(path) for path in sorted(EXAMPLES_DIRECTORY.iterdir()) if path.suffix in _TEXT_SUFFIXES]


def get_example_path(name: str) -> Path:
    """Return the path of the example `name`, or raise NotFound."""
    if all(example.name != name for example in list_examples()):
        raise NotFound(f"there is no example '{name[:100]}'")
    return EXAMPLES_DIRECTORY / name


class PassEntry(Model):
    name: str
    summary: str
    options: dict[str, bool | int | float | str]
    """Each option's value; in the catalog, its default."""


class Catalog(Model):
    passes: list[PassEntry]
    pipelines: dict[str, list[str]]


def list_passes() -> Catalog:
    """Return every pass with its default options, and the pipelines."""
    passes = [PassEntry(name=p.name, summary=p.summary, options=dict(p.options)) for p in map(find_pass, PASS_NAMES)]
    return Catalog(passes=passes, pipelines={name: list(members) for name, members in PIPELINES.items()})


def list_planned_passes(text: str) -> list[PassEntry]:
    """Return the passes that the `--passes` list `text` expands to, with their options."""
    return [PassEntry(name=p.name, summary=p.summary, options=options) for p, options, _ in parse_passes(text)]
