# Overlay: keep the checkpoint with the lowest val/loss as best.ckpt, and stop after two validations that do not beat it.
trainer:
  max_epochs: 10
  callbacks+:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        patience: 2
        check_on_train_epoch_end: false
    - class_path: tasks.SaveBest
