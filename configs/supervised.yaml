# Supervised fine-tuning on conversations.
data:
  class_path: datamodules.SupervisedDM
model:
  class_path: tasks.SFT
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 2
