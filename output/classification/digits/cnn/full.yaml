# Thirty random trials, each to its end. pruned.yaml tries the same thirty.
method: random
run_cap: 30
metric: {name: val/accuracy, goal: maximize}
parameters:
  optim.lr: {distribution: log_uniform_values, min: 1e-5, max: 1e-1}
  optim.weight_decay: {distribution: log_uniform_values, min: 1e-4, max: 1}
  model.dropout: {min: 0.0, max: 0.8}
  model.hidden: {values: [16, 64, 256]}
