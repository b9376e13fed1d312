"""Writes the bundled dump of a real miscompile. It needs a jax whose XLA has the fault, such as 0.10.2."""

import os
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ARCHIVE = Path(__file__).parents[1] / "app" / "examples" / "00-miscompile.tar.xz"
FLAGS = "--xla_dump_hlo_pass_re=.* --xla_dump_hlo_as_text --xla_dump_large_constants --xla_dump_hlo_snapshots"


def frame_energy(recording, taper, block_start, frame_start):
    """Return a windowed frame and its energy. An out-of-range `frame_start` is clamped into the block."""
    from jax import lax

    block = lax.dynamic_slice(recording, (block_start,), (32,))
    frame = lax.dynamic_slice(block, (frame_start,), (8,))
    return frame * taper, ((frame * taper) ** 2).sum()


def strip_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with TemporaryDirectory() as directory:
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={directory} {FLAGS}"
        import jax

        jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
        arguments = np.sin(np.arange(96, dtype=np.float32) / 3), np.hanning(10)[1:-1].astype(np.float32), 16, 30
        compiled = jax.jit(frame_energy)(*arguments)[1]
        if np.isclose(compiled, ((arguments[0][40:48] * arguments[1]) ** 2).sum()):
            sys.exit(f"jax {jax.__version__} compiles this program correctly")
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(Path(directory).glob("*frame_energy*")):
                if path.suffix in (".txt", ".pb") and "debug_options" not in path.name:
                    archive.add(path, path.name, filter=strip_metadata)


if __name__ == "__main__":
    main()
