# Llama-3.3-70B's config without its weights or tokenizer, so that it compiles offline. From the checkout's root:
#   tpu-mm precompile --config configs/llama-70b.yaml --target v5e-16
# To run it, add --model with a gs:// copy of meta-llama/Llama-3.3-70B-Instruct.
model: configs/models/llama-3.3-70b
