"""IREE's dialects `util`, `flow` and the `hal.tensor` boundary, up to the conversion to `stream`."""
