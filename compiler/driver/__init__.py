"""The trace loop, the verdict and the reducer."""
