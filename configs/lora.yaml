# Overlay: LoRA with gradient checkpointing. Checkpoints hold only the adapters and any new head.
model:
  init_args:
    lora_rank: 16
    gradient_checkpointing: true
