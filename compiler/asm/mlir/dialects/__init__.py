"""The custom assembly formats of each dialect."""
