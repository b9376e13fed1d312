"""Infrastructure for writing passes."""
