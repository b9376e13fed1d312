"""The data model of a trace: snapshots, steps and the report."""
