# A critic that regresses on the rating.
data:
  class_path: datamodules.CriticDM
model:
  class_path: tasks.Critic
  init_args:
    schedule: linear
    warmup: 0.1
trainer:
  max_epochs: 2
