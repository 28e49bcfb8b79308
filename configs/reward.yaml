# A reward model on preference pairs. A second epoch usually overfits.
data:
  class_path: datamodules.PreferenceDM
model:
  class_path: tasks.RewardModel
  init_args:
    schedule: linear
    warmup: 0.1
trainer:
  max_epochs: 1
