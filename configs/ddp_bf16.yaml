# Overlay: DDP on all of the machine's GPUs, in bf16 with float32 master weights.
trainer:
  strategy: ddp
  devices: auto
  precision: bf16-mixed
