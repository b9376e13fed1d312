"""Parser and printer for XLA's HLO text."""
