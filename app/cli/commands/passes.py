"""`passlens passes`."""

import textwrap

from passlens.compiler.api.modules import PASS_NAMES, PIPELINES, find_pass


def print_passes() -> None:
    """Print each pass with its options, and each pipeline with its passes."""
    width = max(map(len, PASS_NAMES)) + 2
    print("Passes")
    for definition in map(find_pass, sorted(PASS_NAMES)):
        print(f"  {definition.name:<{width}}{definition.summary}")
        for option, default in definition.options.items():
            print(f"  {'':<{width}}Option: {option} (default {str(default).lower()})")
    print("\nPipelines")
    for name, passes in PIPELINES.items():
        wrapper = textwrap.TextWrapper(110, f"  {name:<{width}}", " " * (width + 2), break_on_hyphens=False)
        print(wrapper.fill(", ".join(passes)))
