"""Answers the questions that follow a verdict: which kernel, which workaround, and which difference."""
