"""Graph, text and trace diffs."""
