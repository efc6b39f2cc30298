# Every key that the release knew, with a value other than its default where it had one.
model: Qwen/Qwen2-VL-2B-Instruct
revision: main
download-dir: /data/models
dtype: bfloat16
quantization: int8
kv-cache-dtype: fp8
seed: 7
chat-template: "{{ messages[0].content }}"
task: generate
runner: generate
convert: none
max-model-len: 8K
max-num-batched-tokens: 2k
max-num-seqs: 64
block-size: 32
num-gpu-blocks-override: 1000
gpu-memory-utilization: 0.8
enable-prefix-caching: false
enable-chunked-prefill: false
use-v1: false
limit-mm-per-prompt:
  image: 4
  video: 0
mm-processor-kwargs:
  max_pixels: 1003520
mm-processor-cache-gb: 0.5
enable-mm-embeds: false
disable-chunked-mm-input: true
encoder-cache-size: 4096
max-num-encoder-input-tokens: 1024
allowed-local-media-path: /data/media
allowed-media-domains: [example.com, example.org]
max-image-pixels: 50000000
max-media-seconds: 600
max-video-pixels: 100000000
host: 0.0.0.0
port: 8080
api-key: sesame
served-model-name: [captioner, default]
max-queued-requests: 10
max-body-bytes: 64M
step-timeout: 100
shutdown-timeout: 20
bundle-dir: gs://my-bucket/bundle
require-bundle: true
bucket-padding-gap: 128
check-recompilation: true
tensor-parallel-size: 16
num-hosts: 4
host-id: 1
coordinator: 10.0.0.7:8476
host-timeout: 10
join-timeout: 900
trust-remote-code: true
enforce-eager: true
disable-log-stats: true
disable-log-requests: true
