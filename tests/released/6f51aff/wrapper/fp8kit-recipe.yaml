weights: channel
activations: dynamic
rounding: nearest
equalise: false
kv_cache: false
keep_worst: 0
ignore: []
