# @package _global_
# For long dynamics. Below this width the work on the edges prevails, and one layer is much less accurate.
model:
  width: 16
