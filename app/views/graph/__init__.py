"""Selection, folding and layout of graph diffs."""
