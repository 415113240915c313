"""How far the result is from the original, and which groups to spare in order to meet a budget."""
