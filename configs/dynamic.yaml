# One weight scale per output channel, and one activation scale per token, measured while serving.
# It needs no data, and vLLM, SGLang, TGI and transformers all read it.
weights: channel
activations: dynamic
