population: 2
interval: 4
metric: {name: val/q, goal: maximize}
parameters:
  h0: {min: 0.0, max: 1.0}
  h1: {min: 0.0, max: 1.0}
initial:
  - {h0: 1, h1: 0}
  - {h0: 0, h1: 1}
resample: 0.5  # a factor cannot move a zero
