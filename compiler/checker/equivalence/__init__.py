"""Compares snapshots by evaluation."""
