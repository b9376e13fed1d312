"""The data behind each view of a stored step, independent of HTTP."""
