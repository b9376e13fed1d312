"""Imports XLA dump directories."""
