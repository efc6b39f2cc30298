# SmolVLM with one 512 px tile an image in place of up to 17: much faster, and blind to fine print.
model: HuggingFaceTB/SmolVLM-256M-Instruct
mm-processor-kwargs:
  size:
    longest_edge: 512
