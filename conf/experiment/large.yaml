# @package _global_
# Millions of mixed frames, on GPUs. docs/performance.md says which of these choices were measured.
model:
  width: 192
  base_width: 48 # μP carries the rate over from the default width
  layers: 3
data:
  batch_size: 256
  max_atoms: 4000
  valid_fraction: 0.005
  test_fraction: 0.005
trainer:
  max_epochs: 10
  validate_every: 2000
  ema_decay: 0.999
