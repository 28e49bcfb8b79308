# Supervised fine-tuning on token ids.
data:
  class_path: datamodules.PretokenizedDM
model:
  class_path: tasks.SFT
  init_args:
    lr: 2.0e-5
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
