# Overlay: TensorBoard logs, beside metrics.csv. View them with: tensorboard --logdir runs/tensorboard
trainer:
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: tensorboard
