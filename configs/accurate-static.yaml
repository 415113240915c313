# As `static`, with compensated rounding everywhere.
weights: tensor
activations: static
rounding: compensated
equalise: true
