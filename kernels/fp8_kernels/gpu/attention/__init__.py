"""RoPE and paged attention: the kernels, the split of long contexts, the tile sizes and the launches."""
