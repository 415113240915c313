# One weight scale per output channel, and one activation scale per token, measured while serving.
# It needs no data, and vLLM, SGLang, TGI and transformers all read it.
# GPT-2's Conv1D layers get one weight scale per tensor instead: transformers loads no other.
weights: channel
activations: dynamic
