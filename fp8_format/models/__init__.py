"""What a model is made of, from its config and its tensors' names; and its tokenizer."""
