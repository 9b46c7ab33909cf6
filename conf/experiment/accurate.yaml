# @package _global_
model:
  width: 64
  max_l: 3
loss:
  forces: 1 # a long run has steps to spare for the energies
trainer:
  max_epochs: 200
  compile: "true"
