"""Any model: transformers' own forward, on our GEMM, experts and paged attention."""
