weights: tensor
activations: static
rounding: nearest
equalise: true
kv_cache: false
keep_worst: 0
ignore: []
samples: 8
max_length: 64
keep_activations:
- down_proj
- layers.0.self_attn
