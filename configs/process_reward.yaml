# A process reward model.
data:
  class_path: datamodules.ProcessRewardDM
model:
  class_path: tasks.ProcessRewardModel
  init_args:
    lr: 1.0e-5
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
