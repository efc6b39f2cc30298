model: HuggingFaceTB/SmolVLM-256M-Instruct
max-model-len: 2K
max-num-batched-tokens: 16
max_num_seqs: 4
mm-processor-kwargs:
  size:
    longest_edge: 512
