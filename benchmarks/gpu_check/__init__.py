"""Tests the Triton kernels on this GPU, then times the GEMM and decoding. It installs and downloads nothing."""
