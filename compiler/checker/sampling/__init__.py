"""Evaluates chosen elements of a region at its true shapes, without allocating its arrays."""
