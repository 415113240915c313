"""Fine-tunes that are not a model folder: a LoRA adapter, or a model in memory."""
