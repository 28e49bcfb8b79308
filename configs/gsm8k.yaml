# Supervised fine-tuning on worked maths answers.
data:
  class_path: datamodules.GSM8KDM
model:
  class_path: tasks.SFT
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 3
