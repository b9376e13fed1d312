"""Middleware that wraps every route."""
