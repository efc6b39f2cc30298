# LLaVA-1.5-7B's config without its weights or tokenizer, so that it compiles offline. From the checkout's root:
#   tpu-mm precompile --config configs/llava-1.5-7b.yaml --target v5e-4
# To run it, add --model llava-hf/llava-1.5-7b-hf, or a gs:// copy of that.
model: configs/models/llava-1.5-7b
