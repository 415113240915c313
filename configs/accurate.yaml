# As `dynamic`, but each weight's rounding error is compensated by the others, from calibration data.
weights: channel
activations: dynamic
rounding: compensated
