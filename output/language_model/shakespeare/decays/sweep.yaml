method: grid
metric: {name: val/loss, goal: minimize}
parameters:
  train.stages.1.optim.scheduler.name: {values: [linear, cosine]}
  train.stages.1.optim.scheduler.min_lr: {values: [0, 1.0e-4, 3.0e-4, 6.0e-4]}
