# A model that predicts a rating for each attribute.
data:
  class_path: datamodules.RatingDM
  init_args:
    attributes: [helpfulness, correctness]
model:
  class_path: tasks.Regression
  init_args:
    schedule: linear
    warmup: 0.1
trainer:
  max_epochs: 2
