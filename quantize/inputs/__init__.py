"""What the quantizer reads beside a model: adapters and data."""
