"""GPU-dialect kernels as CUDA C++, and calls into cuBLASLt and cuDNN. Importing it needs no GPU library."""
