# KTO on replies with a thumb up or down.
data:
  class_path: datamodules.FeedbackDM
model:
  class_path: tasks.KTO
  init_args:
    schedule: cosine
    warmup: 0.1
trainer:
  max_epochs: 1
