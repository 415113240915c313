# FP8 weights, with activations left alone.
weights: channel
activations: none
