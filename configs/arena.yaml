# A three-way judge, trained and evaluated on both orders of the responses, so one epoch sees each row twice.
data:
  class_path: datamodules.ArenaDM
  init_args:
    swap: true
model:
  class_path: tasks.Classifier
  init_args:
    schedule: linear
    warmup: 0.1
trainer:
  max_epochs: 1
