# One round of INPO.
data:
  class_path: datamodules.NashPreferenceDM
model:
  class_path: tasks.INPO
  init_args:
    lr: 5.0e-7
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
