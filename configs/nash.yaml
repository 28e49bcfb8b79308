# One round of INPO.
data:
  class_path: datamodules.NashPreferenceDM
model:
  class_path: tasks.INPO
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
