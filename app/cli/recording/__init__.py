"""Runs a user's command with XLA dumping. It executes arbitrary commands, so only the command line may import it."""
