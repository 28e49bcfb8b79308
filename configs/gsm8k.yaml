# Supervised fine-tuning on worked maths answers.
data:
  class_path: datamodules.GSM8KDM
model:
  class_path: tasks.SFT
  init_args:
    lr: 2.0e-5
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
