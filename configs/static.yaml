# One weight scale and one calibrated activation scale per fused group.
weights: tensor
activations: static
rounding: selective
equalise: true
