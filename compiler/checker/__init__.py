"""Decides whether two snapshots compute the same values."""
