# Overlay: also keep a checkpoint from every 500th optimizer step, under checkpoints/ in the run's folder.
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 500
        save_top_k: -1
