# @package _global_
# For long dynamics. One layer lets the model run from tables, and makes its heat flux exact.
model:
  width: 16
  layers: 1
  max_l: 3
