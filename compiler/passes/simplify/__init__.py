"""Target-independent simplifications."""
