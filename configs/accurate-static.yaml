# As `static`, with compensated rounding.
weights: tensor
activations: static
rounding: compensated
equalise: true
