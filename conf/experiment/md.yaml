# @package _global_
# For long dynamics. One layer is less accurate, and let a hot silicon particle shed clusters.
model:
  width: 16
