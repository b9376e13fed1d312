"""Finds the parts of two snapshots that differ, without evaluating anything."""
