"""Tensor parallelism on torch.distributed. Rank 0 leads: it schedules, samples and serves."""
