# Overlay: FSDP2. The weights, gradients and optimizer state are sharded over all devices.
trainer:
  devices: auto
  precision: bf16-mixed
  strategy:
    class_path: tasks.ShardedStrategy
