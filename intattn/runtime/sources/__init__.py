"""Where float weights come from: the hub, checkpoints and adapters."""
