population: 10
interval: 1ep
metric: {name: val/accuracy, goal: maximize}
parameters:
  optim.lr: {distribution: log_uniform_values, min: 1e-3, max: 0.3}
  optim.weight_decay: {distribution: log_uniform_values, min: 1e-6, max: 1e-2}
  model.dropout: {min: 0.0, max: 0.6}
