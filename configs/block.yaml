# One weight scale per 128 x 128 block, and one activation scale per token and 128 columns.
weights: block
activations: dynamic
