# Offline GRPO on groups of scored answers.
data:
  class_path: datamodules.GroupDM
model:
  class_path: tasks.GRPO
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
