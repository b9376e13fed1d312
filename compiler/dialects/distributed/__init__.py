"""Collectives, shardings and asynchronous operations."""
