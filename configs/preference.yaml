# DPO on preference pairs.
data:
  class_path: datamodules.PreferenceDM
model:
  class_path: tasks.DPO
  init_args:
    lr: 5.0e-6
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
