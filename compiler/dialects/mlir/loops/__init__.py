"""Control flow and loop nests: cf, scf, affine and linalg."""
