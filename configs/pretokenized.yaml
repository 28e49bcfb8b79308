# Supervised fine-tuning on token ids.
data:
  class_path: datamodules.PretokenizedDM
model:
  class_path: tasks.SFT
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
