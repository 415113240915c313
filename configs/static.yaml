# One weight scale and one calibrated activation scale per fused group.
weights: tensor
activations: static
equalise: true
