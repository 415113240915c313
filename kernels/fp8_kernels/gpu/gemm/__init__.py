"""The GEMM: its kernel, its tile sizes and its launch."""
