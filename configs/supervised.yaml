# Supervised fine-tuning on conversations.
data:
  class_path: datamodules.SupervisedDM
model:
  class_path: tasks.SFT
  init_args:
    lr: 2.0e-5
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
