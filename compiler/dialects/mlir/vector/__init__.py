"""The `vector` dialect. A vector is an array, like a tensor."""
