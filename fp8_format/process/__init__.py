"""What every command shares and the format does not need: flags, messages, signals and the heap."""
