"""One device's share of the work: its tables, cache and graphs."""
