# DPO on preference pairs.
data:
  class_path: datamodules.PreferenceDM
model:
  class_path: tasks.DPO
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
