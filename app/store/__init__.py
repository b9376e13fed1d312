"""Storage of runs: rows in SQLite or PostgreSQL, and compressed blobs in a directory."""
