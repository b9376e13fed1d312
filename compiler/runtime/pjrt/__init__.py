"""Runs modules through the real XLA, in a subprocess. Nothing that is served may import it."""
