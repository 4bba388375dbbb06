# The first members of pbt.yaml, each trained to its end as it is: the same number of steps.
method: random
run_cap: 10
metric: {name: val/accuracy, goal: maximize}
parameters:
  optim.lr: {distribution: log_uniform_values, min: 1e-3, max: 0.3}
  optim.weight_decay: {distribution: log_uniform_values, min: 1e-6, max: 1e-2}
  model.dropout: {min: 0.0, max: 0.6}
