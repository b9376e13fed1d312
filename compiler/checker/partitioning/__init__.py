"""Relates the snapshots before and after SPMD partitioning, so that their regions can be compared."""
