"""From weights and statistics to scales and FP8 codes."""
