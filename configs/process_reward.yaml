# A process reward model.
data:
  class_path: datamodules.ProcessRewardDM
model:
  class_path: tasks.ProcessRewardModel
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
