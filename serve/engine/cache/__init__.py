"""Who holds which block of the cache and which snapshot of states. No tensors."""
