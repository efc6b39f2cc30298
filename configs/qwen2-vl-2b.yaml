# For one TPU chip. Build its bundle anywhere with:
#   tpu-mm precompile --config configs/qwen2-vl-2b.yaml --target v5e-1
model: Qwen/Qwen2-VL-2B-Instruct
max-model-len: 8192
max-num-seqs: 64
limit-mm-per-prompt:
  image: 4
mm-processor-kwargs:
  max_pixels: 1003520 # 1,280 tokens of 28 x 28 pixels
