"""Finds what XLA's back ends would miscompile in a module whose dataflow is correct."""
